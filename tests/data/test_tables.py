import numpy as np
import pytest

from metriclab.data.tables import read_table
from metriclab.errors import InputError

AS_SAVED = {
    "clean": "path,label\na.jpg,Vögel\nb.jpg,007\n",
    "excel": "\ufeffpath;label\r\na.jpg;Vögel\r\nb.jpg;007\r\n;\r\n",
    "old mac": "path,label\ra.jpg,Vögel\rb.jpg,007",
    "tabs": "path\tlabel\na.jpg\tVögel\nb.jpg\t007\n",
    "case and spaces": ' Path , LABEL \na.jpg , "Vögel"\n b.jpg,007\u00a0\n',
    "blank rows": "\n\npath,label\n\na.jpg,Vögel\n  \n,\nb.jpg,007\n\n",
    "title": "Photos, spring, final, v2\n\npath;label\na.jpg;Vögel\nb.jpg;007\n",
    "title that is a column's name": "Label,\npath,label\na.jpg,Vögel\nb.jpg,007\n",
    "all quoted": '"path","label"\n"a.jpg","Vögel"\n"b.jpg","007"\n',
    "sep line": "sep=;\npath;label\na.jpg;Vögel\nb.jpg;007\n",
    "trailing separators": "path,label,\na.jpg,Vögel,,\nb.jpg,007\n",
    "pandas index": ",path,label\n0,a.jpg,Vögel\n1,b.jpg,007\n",
}


@pytest.mark.parametrize("columns", [(), ("label",), ("path", "label")])
@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, form, columns):
    table = read_table(write("t.csv", AS_SAVED[form]), columns)
    assert table.text("path").tolist() == ["a.jpg", "b.jpg"]
    assert table.text("label").tolist() == ["Vögel", "007"]


def test_rows_know_their_lines(write):
    table = read_table(write("t.csv", 'Title\n\na,b\n1,"two\nlines"\n\n2,x\n'), ["b"])
    assert table.lines.tolist() == [4, 7]
    assert table.text("b").tolist() == ["two\nlines", "x"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_long_file_keeps_its_text_and_lines(write, end):
    names = [f"{n}{'é🦜'[: n % 3]}" for n in range(40_000)]
    table = read_table(
        write("t.csv", end.join(["Title", "a,b", "", *(f" {name},x" for name in names)])), ["b"]
    )
    assert table.text("a").tolist() == names
    np.testing.assert_array_equal(table.lines, np.arange(40_000) + 4)


def test_columns_named_by_numbers(write):
    table = read_table(write("t.csv", "0,1,2\n5,2,A\n2,7,B\n"), ["2"])
    assert table.text("2").tolist() == ["A", "B"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("path,label\n", "no rows"),
        ("path,lable\na,b\n", "Did you mean 'lable'"),
        ("x,y\n1,2\n3,label\n4,5\n", "Unknown column 'label'"),
        ("path,label,Label\na,b,c\n", "2 columns named"),
        ("path,label\na,b\nc,Smith, J\n", "line 3: 3 cells under a header of 2"),
        ('path,label\na,"b\nc,d\n', "line 2: .*quotes"),
        ("path,label\na,Vögel\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(write, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write("t.csv", text), ["label"])


def test_a_huge_cell_is_refused(write):
    with pytest.raises(InputError, match=r"line 3: .* over 1000 characters"):
        read_table(write("t.csv", f"a,b\n1,2\n3,{'x' * 5000}\n")).text("b")


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("x,y\n1.234,a\n,b\n1e3,c\n", [1.234, np.nan, 1000]),
        ("x;y\n1,5;2,5\n-0,25;3,5\n", [1.5, -0.25]),
        ("x;y\n1.234,5;a\n1\u00a0200;b\n", [1234.5, 1200]),
        ('x,y\n"1,234.5",a\n"2,000",b\n', [1234.5, 2000]),
        ("x;y\n1.200;0,5\n950;1\n", [1200, 950]),
        ("x;y\n1,200;0,5\n950;1\n", [1.2, 950]),
        ("x\ty\n1.200\t0,5\n950\t1\n", [1200, 950]),
        ("x\ty\n1.200\t5\n950\t1\n", [1.2, 950]),
        ("x;y\n1.200;0.5\n950;1\n", [1.2, 950]),
        ("x,y\n１２,a\n−3,b\n", [12, -3]),
    ],
)
def test_numbers_as_people_write_them(write, text, values):
    np.testing.assert_array_equal(read_table(write("t.csv", text)).numbers("x"), values)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1,234", "5"), "thousands"),
        (("1.234", "5"), "thousands"),
        (("1,5", "2.5"), "comma"),
        (("n/a", "1"), "not a number"),
    ],
)
def test_a_doubtful_number_is_refused_with_its_line(write, cells, message):
    with pytest.raises(InputError, match=f"line 2: x '{cells[0]}' .*{message}"):
        read_table(write("t.csv", f"x;y\n{cells[0]};a\n{cells[1]};b\n")).numbers("x")
