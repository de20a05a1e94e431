"""The plain path: the model's own `forward` on pixel values, with one sequence for each caption or beam."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from captioner.errors import UserError
from captioner.generators.base import State
from captioner.nn.pretrained import summarize_error
from captioner.structures import Captions
from captioner.text.vocabulary import END, START
from captioner.vlm.generator import VlmGenerator, compute_positions
from captioner.vlm.inputs import PIXELS_KEY, ImageInput, VlmInputs, concatenate_padded, list_examples
from captioner.vlm.processing import VlmProcessor
from captioner.vlm.tuning import TuningOptions

_PROBE_TOLERANCE = 1e-2  # of a log-probability
_HALF_PRECISION_PROBE_TOLERANCE = 1.0

Example = tuple[ImageInput, Tensor]  # an image and its encoded prompt


@dataclass
class _Group:
    """The decoding state of the images whose prefixes have the same length, and so need no padding."""

    cache: Any  # transformers' key-value cache, with one row for each beam
    memory: dict[str, Tensor]  # for each row, what the decoder reads by cross-attention
    owners: Tensor  # each row's index among the group's first images
    positions: Tensor  # each row's next position
    length: int

    def select_rows(self, rows: Tensor) -> None:
        """Keep the rows at the indices `rows`, which may repeat."""
        if torch.equal(rows, torch.arange(len(self.owners), device=rows.device)):
            return
        owners = self.owners[rows]
        if torch.equal(owners, self.owners):  # beams of one image have the same cross-attention keys and values
            getattr(self.cache, "self_attention_cache", self.cache).reorder_cache(rows)
            return
        self.cache.reorder_cache(rows)
        self.memory = {key: tensor[rows] for key, tensor in self.memory.items()}
        self.owners, self.positions = owners, self.positions[rows]


class _Groups(list[_Group]):
    """The groups of a search, as an entry of `State.per_image`. Each beam's row index is in the state's tensors."""

    def index_select(self, *_: Any) -> "_Groups":
        return self


class PlainGenerator(VlmGenerator):
    """Any image-text-to-text model. One with cross-attention encodes an image once for all of its captions.

    `step` updates transformers' cache in place, so a state can be continued only once.
    """

    def __init__(self, model: Any, processor: VlmProcessor, tuning: TuningOptions) -> None:
        super().__init__(model, processor, tuning)
        self.uses_cache = True
        self._is_blip, self._has_encoder = model.config.model_type == "blip", model.config.is_encoder_decoder
        parameters = inspect.signature(self._get_decoder().forward).parameters
        # transformers is renaming this argument, and would silently ignore the wrong name.
        self._cache_key = "cache" if "cache" in parameters else "past_key_values"
        self._can_skip_logits = "logits_to_keep" in parameters
        start_ids = [model.generation_config.decoder_start_token_id, model.generation_config.forced_bos_token_id]
        self._decoder_start_ids = torch.tensor([index for index in start_ids if index is not None], dtype=torch.long)

    def forward(self, inputs: VlmInputs, captions: Captions) -> Tensor:  # type: ignore[override]
        return self._map_logits(self._compute_caption_logits(inputs, captions), is_decoding=False)

    def _compute_caption_logits(self, inputs: VlmInputs, captions: Captions) -> Tensor:
        """Return the model's logits [M, V'] for the real tokens of `captions`."""
        examples, device, lengths = list_examples(inputs), inputs.mask.device, captions.mask.sum(1).tolist()
        rows = zip(captions.owner.tolist(), self._to_model_ids(captions.tokens).cpu(), lengths, strict=True)
        sequences = [self._build_sequence(examples[owner], ids[: length - 1]) for owner, ids, length in rows]
        ends = torch.tensor([sequence["input_ids"].shape[1] for sequence in sequences])
        starts = ends - torch.tensor(lengths)  # of the tokens whose logits predict a caption
        with self._autocast():
            memory = {key: rows[captions.owner] for key, rows in self._encode_memory(examples, device).items()}
            kept_count = int(ends.max() - starts.min())
            logits = self._run_decoder(
                concatenate_padded(sequences, device), memory, kept_count, use_cache=False
            ).logits
        caption_indices, positions = captions.get_token_indices()
        # Columns are counted from the end, because some models prepend image tokens of their own.
        return logits[caption_indices, (starts - ends.max()).to(device)[caption_indices] + positions]

    def start(self, inputs: VlmInputs) -> State:  # type: ignore[override]
        if not self.uses_cache:
            return State({name: getattr(inputs, name) for name in VlmInputs._fields}, {})
        examples, device = list_examples(inputs), inputs.mask.device
        sequences = [self._build_sequence(example, example[1][:0]) for example in examples]
        indices_by_length = defaultdict(list)
        for index, sequence in enumerate(sequences):
            indices_by_length[sequence["input_ids"].shape[1]].append(index)
        groups, logits, coordinates = _Groups(), [], []
        for length, indices in indices_by_length.items():
            group_sequences = [sequences[index] for index in indices]
            with self._autocast():
                memory = self._encode_memory([examples[index] for index in indices], device)
                output = self._run_decoder(concatenate_padded(group_sequences, device), memory, 1, use_cache=True)
            positions = torch.stack([compute_positions(self.model, sequence).max() + 1 for sequence in group_sequences])
            coordinates += [(len(groups), row) for row in range(len(indices))]
            owners = torch.arange(len(indices), device=device)
            groups.append(_Group(output[self._cache_key], memory, owners, positions.to(device), length))
            logits.append(output.logits[:, -1])
        order = torch.tensor([index for indices in indices_by_length.values() for index in indices]).argsort()
        group_indices, rows = torch.tensor(coordinates)[order].to(device).unbind(1)
        per_image = {"logits": torch.cat(logits)[order], "group": group_indices, "row": rows}
        return State({**per_image, "groups": cast(Tensor, groups)}, {})

    def step(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        per_image = state.per_image
        if not self.uses_cache:
            logits, per_beam = self._step_without_cache(tokens, state)
        elif "row" in state.per_beam:
            logits, per_beam = self._step_with_cache(tokens, state)
        else:  # the prefix's last token stands for START
            logits = per_image["logits"][:, None].expand(*tokens.shape, -1)
            per_beam = {"row": per_image["row"][:, None].expand_as(tokens)}
        return self._map_logits(logits, is_decoding=True), State(per_image, per_beam)

    def _step_with_cache(self, tokens: Tensor, state: State) -> tuple[Tensor, dict[str, Tensor]]:
        first_logits, rows = state.per_image["logits"], state.per_beam["row"].clone()
        logits = first_logits.new_empty(*tokens.shape, first_logits.shape[-1])
        for group_index in state.per_image["group"].unique().tolist():
            group = cast(_Groups, state.per_image["groups"])[group_index]
            is_member = state.per_image["group"] == group_index
            group.select_rows(rows[is_member].flatten())
            arguments = {"input_ids": self._to_model_ids(tokens[is_member]).view(-1, 1), self._cache_key: group.cache}
            # These two cannot derive a position from the length of the cache.
            if hasattr(self.model.base_model, "get_rope_index"):
                arguments["position_ids"] = group.positions[None, :, None].expand(3, -1, -1)
            elif self.model.config.model_type == "git":
                arguments["position_ids"] = group.positions[:, None]
            group.positions, group.length = group.positions + 1, group.length + 1
            self._validate_length(group.length)
            with self._autocast():
                output = self._run_decoder(arguments, group.memory, 1, use_cache=True)
            logits[is_member] = output.logits[:, -1].unflatten(0, (-1, tokens.shape[1]))
            rows[is_member] = torch.arange(len(group.owners), device=rows.device).view(-1, tokens.shape[1])
        return logits, {"row": rows}

    def _step_without_cache(self, tokens: Tensor, state: State) -> tuple[Tensor, dict[str, Tensor]]:
        history = tokens[..., None]
        if "history" in state.per_beam:
            history = torch.cat([state.per_beam["history"], history], dim=-1)
        targets = torch.nn.functional.pad(history[..., 1:].clamp(min=END), (0, 1), value=END).flatten(0, 1)
        owner = torch.arange(len(tokens), device=tokens.device).repeat_interleave(tokens.shape[1])
        logits = self._compute_caption_logits(VlmInputs(**state.per_image), Captions(targets, owner))
        return logits.unflatten(0, history.shape)[:, :, -1], {"history": history}

    @torch.no_grad()
    def probe_architecture(self) -> None:
        """Decode without a cache unless the cache gives teacher-forced logits. Raise `UserError` if those fail."""
        self.eval()
        processor, name = self.processor, self.processor.source.name
        inputs = VlmInputs.collate([processor.process_image(processor.blank_image)], [processor.encode_prompt(None)])
        tokens = torch.tensor([self.vocabulary.encode_text("A gray square.")])
        try:
            expected = self(inputs, Captions(tokens, torch.zeros(1, dtype=torch.long)))
        except Exception as error:  # each architecture rejects its arguments with an exception of its own
            raise UserError(f"vlm.name={name} cannot score a caption: {summarize_error(error)}") from error
        try:
            state, step_logits = self.start(inputs), []
            for token in [START, *tokens[0, :-1].tolist()]:
                logits, state = self.step(torch.full((1, 2), token), state)
                step_logits.append(logits[0, -1])
        except Exception:
            self.uses_cache = False
        else:
            differences = (torch.stack(step_logits).float().log_softmax(-1) - expected.float().log_softmax(-1)).abs()
            tolerance = _PROBE_TOLERANCE if self.frozen_dtype == torch.float32 else _HALF_PRECISION_PROBE_TOLERANCE
            self.uses_cache = bool(differences.gather(1, tokens.T).max() <= tolerance)
        self.train()

    def _get_decoder(self) -> Any:
        return self.model.text_decoder if self._is_blip else self.model

    def _build_sequence(self, example: Example, caption_ids: Tensor) -> dict[str, Tensor]:
        """Return the decoder's arguments for one sequence: the prefix of `example`, and then `caption_ids`."""
        if self._has_encoder or self._is_blip:
            prefix = self._decoder_start_ids if self._has_encoder else example[1]
            sequence = {"input_ids": torch.cat([prefix, caption_ids])[None]}
        else:
            sequence = self.processor.build_model_inputs(*example, caption_ids)
        self._validate_length(sequence["input_ids"].shape[1])
        return sequence

    def _encode_memory(self, examples: list[Example], device: torch.device) -> dict[str, Tensor]:
        """Return the `states` [B, R, D] that the decoder reads by cross-attention, and their `mask`, if it has any."""
        if not (self._has_encoder or self._is_blip):
            return {}
        arguments = concatenate_padded([self.processor.build_model_inputs(*example) for example in examples], device)
        if self._is_blip:
            return {"states": self.model.vision_model(pixel_values=arguments[PIXELS_KEY]).last_hidden_state}
        self._validate_length(arguments["input_ids"].shape[1])
        start_ids = self._decoder_start_ids[:1].expand(len(examples), 1).to(device)
        output = self.model.base_model(**arguments, decoder_input_ids=start_ids, use_cache=False)
        return {"states": output.encoder_last_hidden_state, "mask": arguments["attention_mask"]}

    def _run_decoder(
        self, arguments: dict[str, Any], memory: dict[str, Tensor], kept_count: int, use_cache: bool
    ) -> Any:
        """Return the model's output for `arguments`, with the logits of at least the last `kept_count` tokens."""
        from transformers.modeling_outputs import BaseModelOutput

        arguments = {**arguments, **({"logits_to_keep": kept_count} if self._can_skip_logits else {})}
        if self._is_blip:
            arguments["encoder_hidden_states"] = memory["states"]
        elif self._has_encoder:
            arguments["decoder_input_ids"] = arguments.pop("input_ids")
            arguments |= {"encoder_outputs": BaseModelOutput(memory["states"]), "attention_mask": memory["mask"]}
        return self._get_decoder()(**arguments, use_cache=use_cache)
