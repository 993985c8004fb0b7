"""Log-probabilities, in the shape that chat completions and Ollama share."""

from dataclasses import dataclass

from saguaro.codec.bodies import Object
from saguaro.engine.sequence import Sequence
from saguaro.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: Tokenizer
    names_by_id: bool = False

    def name(self, token: int) -> str:
        """Part of a character is spelt out, so that different tokens keep different names."""
        if self.names_by_id:
            return f"token_id:{token}"
        own = self.tokenizer.token_bytes(token)
        try:
            return own.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in own)

    def entries(self, sequence: Sequence, places: range) -> list[Object]:
        """One for each of these places in the output."""
        return [self._entry(sequence, place) for place in places]

    def _entry(self, sequence: Sequence, place: int) -> Object:
        known = sequence.logprobs[place]

        def scored(token: int) -> Object:
            own = list(self.tokenizer.token_bytes(token))
            return {"token": self.name(token), "logprob": known[token].logprob, "bytes": own}

        top = sorted(known, key=lambda token: known[token].rank)[: sequence.params.logprobs]
        return {**scored(sequence.tokens[len(sequence.prompt) + place]), "top_logprobs": list(map(scored, top))}
