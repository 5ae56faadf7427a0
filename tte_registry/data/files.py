"""Reading users' text files and folders."""

from pathlib import Path

from tte_registry.errors import TTEError


def require_folder(path: Path) -> Path:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise TTEError(f"{path} {problem}: give a folder of images, or of class folders")
    return path


def read_text(path: Path) -> str:
    """UTF-8, with or without the byte order mark that Windows editors add."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise TTEError(f"{path} is not UTF-8 text: save it again as UTF-8") from error
    except OSError as error:
        raise TTEError(f"cannot read {path}: {error.strerror}") from error
