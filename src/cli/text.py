"""Text that a user pipes in or names."""

from ..domain import RequestError


def decoded(data: bytes, source: str = "Standard input") -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"{source} is not UTF-8: it has the byte {error.object[error.start]:#04x}. "
            "Save it as UTF-8, or convert it with iconv."
        ) from None
