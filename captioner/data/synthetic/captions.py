"""Ground-truth captions of a generated scene."""

from collections.abc import Sequence
from dataclasses import dataclass

from captioner.data.synthetic.layout import SceneObject, SeededRandom

_COMPLETE_CAPTION_COUNT = 3
_PARTIAL_CAPTION_COUNT = 2

# {0}, {1} and {2} are objects. {relation} locates {0} relative to {1}, and {position} locates {0} in the image.
_ONE_OBJECT = ("{0} {position}", "there is {0} {position}", "{0} on a {tone} background")
_TWO_OBJECTS = ("{0} {relation} {1}", "{0} is {relation} {1}", "there is {0} {relation} {1}")
# By object count: the templates that mention every object, and those that may omit some.
_TEMPLATES = {
    1: (("{0}", "a picture of {0}", "a {tone} picture with {0} {position}"), _ONE_OBJECT),
    2: (("{0} and {1}", "a picture of {0} and {1}", "{0} and {1} on a {tone} background", *_TWO_OBJECTS), _ONE_OBJECT),
    3: (
        (
            "{0} {1} and {2}",
            "a picture of {0} {1} and {2}",
            "{0} {1} and {2} on a {tone} background",
            "{0} {relation} {1} and also {2}",
        ),
        _ONE_OBJECT + _TWO_OBJECTS,
    ),
}
_POSITIONS = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the middle", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)


@dataclass(frozen=True, slots=True)
class Mention:
    """A phrase such as "a small red circle": `text.split()[start:end]` of a caption refers to `objects[object]`."""

    object: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class SceneCaption:
    """A caption. `text` is lowercase without punctuation, so that every word tokenizer agrees with `mentions`."""

    text: str
    mentions: tuple[Mention, ...]


def generate_captions(
    rng: SeededRandom, objects: Sequence[SceneObject], tone: str, image_size: int
) -> tuple[SceneCaption, ...]:
    """Return five captions of `objects`, from different templates. The first three mention every object.

    `tone` is that of the background, and `image_size` is the image's side in pixels.
    """
    complete_templates, partial_templates = _TEMPLATES[len(objects)]
    templates = rng.permute_items(complete_templates)[:_COMPLETE_CAPTION_COUNT]
    templates += rng.permute_items(partial_templates)[:_PARTIAL_CAPTION_COUNT]
    return tuple(_fill_template(rng, template, objects, tone, image_size) for template in templates)


def _fill_template(
    rng: SeededRandom, template: str, objects: Sequence[SceneObject], tone: str, image_size: int
) -> SceneCaption:
    order = rng.permute_items(range(len(objects)))
    object_by_field = {f"{{{field}}}": object_index for field, object_index in enumerate(order)}
    subject = objects[order[0]]
    relation = _describe_relation(subject, objects[order[1]]) if len(objects) > 1 else ""
    position = _describe_position(subject, image_size)
    with_size = rng.sample_integer(2) == 0
    words: list[str] = []
    mentions = []
    for token in template.split():
        if token in object_by_field:
            phrase = _describe_object(objects[object_by_field[token]], with_size)
            mentions.append(Mention(object_by_field[token], len(words), len(words) + len(phrase)))
            words += phrase
        else:
            words += token.format(relation=relation, position=position, tone=tone).split()
    return SceneCaption(" ".join(words), tuple(mentions))


def _describe_object(scene_object: SceneObject, with_size: bool) -> list[str]:
    words = [*([scene_object.size] if with_size else []), scene_object.color, scene_object.shape]
    return ["an" if words[0][0] in "aeiou" else "a", *words]


def _describe_relation(subject: SceneObject, other: SceneObject) -> str:
    """Return the direction with the widest gap. The boxes do not touch, so `subject` is entirely on that side."""
    (x0, y0, x1, y1), (u0, v0, u1, v1) = subject.box, other.box
    gaps = {"to the left of": u0 - x1, "to the right of": x0 - u1, "above": v0 - y1, "below": y0 - v1}
    return max(gaps, key=gaps.__getitem__)


def _describe_position(scene_object: SceneObject, image_size: int) -> str:
    x0, y0, x1, y1 = scene_object.box
    return _POSITIONS[3 * (y0 + y1) // (2 * image_size)][3 * (x0 + x1) // (2 * image_size)]
