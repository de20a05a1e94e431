"""The schema of the `vlm` section."""

from typing import Annotated, Literal, Self

from pydantic import Field

from captioner.config.fields import PositiveInt, PositiveNumber, Role, Section

AUTO_REVISION = "auto"
PROMPT_PLACEHOLDER = "{prompt}"

_Text = Annotated[str, Field(min_length=1, description="text")]


class VlmConfig(Section):
    """A pretrained vision-language model, and which of its weights are trained. `kind: none` trains none."""

    kind: Literal["lora", "full", "none"]
    name: Annotated[_Text, Role.VERBATIM]
    revision: Annotated[_Text, Role.VERBATIM, Role.DERIVED]
    prompt: Annotated[str | None, Role.VERBATIM]
    resolution: PositiveInt | None
    tiles: PositiveInt
    train_vision: bool
    activation_checkpointing: Annotated[bool, Role.RUNTIME]
    fast_path: bool
    lora_rank: Annotated[int, Field(ge=1, le=1024, description="a whole number from 1 to 1024")] = 16
    lora_alpha: PositiveNumber = 32.0
    lora_dropout: Annotated[float, Field(ge=0, lt=1, description="a number, 0 or more and under 1")] = 0.0

    def inherit_revision(self, saved: "VlmConfig | None") -> Self:
        """Return this section with the commit that the run with the section `saved` resolved its revision to."""
        return self if saved is None else self.replace(revision=saved.revision)

    def format_prompt(self, text: str | None) -> str | None:
        """Return the whole prompt of an image whose own prompt is `text`, or None for the model's default.

        `text` replaces the placeholder in `self.prompt`. If there is no placeholder, it replaces all of it.
        """
        if self.prompt is not None and PROMPT_PLACEHOLDER in self.prompt:
            return self.prompt.replace(PROMPT_PLACEHOLDER, text or "")
        return self.prompt if text is None else text
