import pytest

from evolution.deploy.writing import append_manifest, write_files

each_format = pytest.mark.parametrize("format", ["keras", "onnx", "tflite", "py"])


def write_export(directory, format, version):
    content = append_manifest(b"network " + version, format, [b"encoder " + version])
    write_files(directory / "model", content, {directory / "encoder": b"encoder " + version})


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@each_format
def test_unmodified_export_is_replaced(tmp_path, format):
    write_export(tmp_path, format, b"first version")
    write_export(tmp_path, format, b"second version")
    assert all(b"second" in content for content in read_files(tmp_path).values())


@each_format
@pytest.mark.parametrize("name", ["model", "encoder"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content.replace(b"first", b"First"),
        lambda content: content + b"print(1)\n",
        lambda content: content + b"# a comment\n",
        lambda content: content[:-1],
    ],
    ids=["replace", "append code", "append comment", "truncate"],
)
def test_edited_file_is_preserved(tmp_path, format, name, edit):
    write_export(tmp_path, format, b"first version")
    (tmp_path / name).write_bytes(edit((tmp_path / name).read_bytes()))
    expected = read_files(tmp_path)
    with pytest.raises(ValueError, match=f"{name} exists"):
        write_export(tmp_path, format, b"second version")
    assert read_files(tmp_path) == expected


def test_unnamed_user_file_is_preserved(tmp_path):
    (tmp_path / "encoder").write_bytes(b"user data")
    with pytest.raises(ValueError, match="encoder exists"):
        write_export(tmp_path, "py", b"first version")
    assert read_files(tmp_path) == {"encoder": b"user data"}


def test_empty_placeholder_is_replaced(tmp_path):
    (tmp_path / "model").touch()
    write_export(tmp_path, "onnx", b"first version")
    assert (tmp_path / "model").read_bytes().startswith(b"network")
