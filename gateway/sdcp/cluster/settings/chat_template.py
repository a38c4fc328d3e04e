"""The file that replaces a model's own chat template."""

from sdcp.cluster.settings.config import ModelOptions
from sdcp.errors import UserError


def read_chat_template(options: ModelOptions) -> str | None:
    if (file := options.chat_template) is None:
        return None
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot read the chat template in {file} as UTF-8 text: {error}"
        ) from error
