"""The colours that pictures, plots and pages share."""

INK = "#1c2430"
MUTED = "#667085"
FAINT = "#aab2c0"
RULE = "#e4e7ec"
ACCENT = "#2f5fd0"
RIGHT = "#12855f"
WRONG = "#d6452c"
CLASSES = (
    *("#2f5fd0", "#e8822a", "#12855f", "#d6452c", "#8a56c9", "#8c5a3c"),
    *("#e06cb4", "#4b5565", "#a3a81c", "#19aec4", "#7fa8f0", "#6cc56a"),
)
