"""A conversation in the terminal: what each line that is typed does."""

import contextlib
import re
from dataclasses import replace

from saguaro.chat.blocks import Event, as_message
from saguaro.chat.conversation import Message
from saguaro.chat.images import checked_part
from saguaro.chat.parser import ReplyParser
from saguaro.chat.template import Chat
from saguaro.cli import output
from saguaro.cli.chat_file import ChatFiles, typed_path
from saguaro.cli.chat_history import History
from saguaro.cli.chat_input import COMMAND
from saguaro.engine.input_processor import Request
from saguaro.errors import ModelError, OptionError, PromptTooLong
from saguaro.json_types import Json, JsonObject
from saguaro.launch.assembly import Assembly
from saguaro.options import suggestion
from saguaro.request import SamplingParams

HELP = """\
/retry        answer the last message again
/image FILE   add a picture to the next message
/system TEXT  set the system message; /system shows it, and /system - removes it
/save FILE    save the chat
/load FILE    go on with a saved chat, in place of this one
/clear        start over, with the same system message
/help         show this
/exit         leave, as Ctrl-D does
Ctrl-C cuts an answer short. To send a message that looks like a command, put \\ before it."""

# Old turns make way until an answer has this share of the context, or max_tokens if that is less.
_ANSWER_SHARE = 0.25


class ChatSession:
    def __init__(
        self, parts: Assembly, params: SamplingParams, system: str | None, variables: JsonObject | None
    ) -> None:
        self._parts = parts
        self._params = params
        self._variables = variables
        self._history = History().with_system(parts.input_processor.system if system is None else system)
        # The history has the model's own system message, so that it can be seen, saved and removed.
        self._input_processor = replace(parts.input_processor, system=None)
        self._files = ChatFiles()
        self._images: list[JsonObject] = []  # for the next message
        self._unanswered: Json = None  # the last message, if its answer failed
        self._retries = 0
        self.is_over = False

    def take(self, line: str) -> None:
        """A line that ends in an error leaves the conversation as it was."""
        if command := COMMAND.fullmatch(line):
            self._obey(command[1], command[2] or "")
        elif line:
            self._ask(line[1:] if line.startswith("\\/") else line)

    def _obey(self, name: str, argument: str) -> None:
        match name.lower(), argument:
            case "/help" | "/?", _:
                output.note(HELP)
            case "/exit", "":
                self.is_over = True
            case "/clear", "":
                self._start_over(History(self._history.system), ChatFiles())
            case "/retry", "":
                self._retry()
            case "/system", _:
                self._system(argument)
            case "/save" | "/load" | "/image", "":
                raise OptionError(f"{name} needs the name of a file")
            case "/image", _:
                self._attach(argument)
            case "/save", _:
                path = self._files.save(argument, self._history.messages())
                output.note(f"Saved {_turns(len(self._history.turns))} to {path}.")
            case "/load", _:
                files = ChatFiles()
                self._start_over(History.of(files.load(argument)), files)
                output.note(f"Loaded {_turns(len(self._history.turns))}.")
            case "/exit" | "/clear" | "/retry", _:
                raise OptionError(f"{name} takes nothing after it")
            case _:
                close = suggestion(name, re.findall(r"(?m)^/\w+", HELP))
                raise OptionError(f"{name} is no command, and was not sent (/help lists them){close}")

    def _start_over(self, history: History, files: ChatFiles) -> None:
        self._history = history
        self._files = files
        self._images = []
        self._unanswered = None

    def _system(self, text: str) -> None:
        if text:
            self._history = self._history.with_system(None if text == "-" else text)
        system = self._history.system
        output.note(f"The system message is: {system['content']}" if system else "There is no system message.")

    def _attach(self, name: str) -> None:
        reader = self._input_processor.image_reader
        if reader is None or not reader.can_see():
            raise OptionError("this model cannot see images; a GGUF model sees through its --mmproj")
        self._images.append(checked_part(typed_path(name)))
        output.note("The picture goes with your next message.")

    def _ask(self, text: str) -> None:
        self._unanswered = [*self._images, {"type": "text", "text": text}] if self._images else text
        self._images = []
        self._retries = 0
        self._answer(self._history.with_question(self._unanswered))

    def _retry(self) -> None:
        self._retries += 1
        if self._unanswered is not None:
            self._answer(self._history.with_question(self._unanswered))
        elif self._history.turns:
            self._answer(self._history.without_last_answer())
        else:
            raise OptionError("there is no message to answer again")

    def _answer(self, asked: History) -> None:
        params = self._params
        if params.seed is not None and self._retries:  # the same seed would give the same answer
            params = replace(params, seed=(params.seed + self._retries) % 2**63)
        fitted = asked.shortened_until(self._fits_context)
        request = self._request(fitted.messages(fitted.dropped), params)
        if fitted.dropped > asked.dropped:
            unseen = _turns(fitted.dropped)
            output.note(f"The context is full, so the model no longer sees the oldest {unseen}. /save keeps all.")
        self._history = fitted.with_answer(self._stream(request))
        self._unanswered = None

    def _request(self, messages: list[Message], params: SamplingParams) -> Request:
        return self._input_processor.request(Chat(messages, self._variables), params)

    def _fits_context(self, messages: list[Message]) -> bool:
        context = self._parts.input_processor.max_length
        try:
            request = self._request(messages, replace(self._params, min_tokens=0))
        except PromptTooLong:
            return False
        wanted = min(self._params.max_tokens or context, _ANSWER_SHARE * context)
        return context - len(request.sequences[0].prompt) >= max(wanted, self._params.min_tokens)

    def _stream(self, request: Request) -> Message:
        """Shows the answer as it comes, with any reasoning dimmed on standard error."""
        assert request.reading is not None
        parser = ReplyParser(request.reading)
        with contextlib.closing(self._parts.driver.pieces(request)) as pieces, contextlib.suppress(KeyboardInterrupt):
            for piece in pieces:
                _show(parser.feed(piece))
        _show(parser.feed("", last=True))
        output.show("\n")
        [sequence] = request.sequences
        if sequence.finish_reason == "error":
            raise ModelError(str(sequence.stop_reason))
        if sequence.finish_reason == "length":
            is_full = len(sequence.tokens) >= self._parts.input_processor.max_length
            output.note(f"The answer was cut short by {'the end of the context' if is_full else 'max_tokens'}.")
        output.report(request.stats)
        return as_message(parser.blocks)


def _show(events: list[Event]) -> None:
    for step, block, text in events:
        if block.kind == "reasoning":
            output.show_aside("\n\n" if step == "close" else text)
        elif block.kind == "call" and step == "open":
            output.show(f"{block.name} ")
        else:
            output.show(text)


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count} turns"
