import pytest

from bulkhead_rewrite.cli import verify as command


@pytest.fixture
def verify(tmp_path, capsys):
    """The exit status and the report for two files' bytes. In-process, to save the start-up."""

    def run(original: bytes, rewritten: bytes, *options: str) -> tuple[int, str]:
        paths = [tmp_path / "original", tmp_path / "rewritten"]
        for path, data in zip(paths, (original, rewritten), strict=True):
            path.write_bytes(data)
        status = command.run(command.parser().parse_words([*map(str, paths), *options]))
        return status, capsys.readouterr().out

    return run
