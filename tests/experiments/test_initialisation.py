from metriclab.experiments import initialisation


def test_every_proxy_starts_at_its_class_however_small_the_sample(train, vectors, monkeypatch):
    seen = []
    monkeypatch.setattr(initialisation, "init_at_class_means", lambda *args: seen.append(args))
    train(*vectors, "loss=normalized_softmax", "head.fit_images=8", "trainer.max_steps=0")
    ((proxies, _, labels),) = seen
    assert labels.unique().tolist() == list(range(len(proxies)))
