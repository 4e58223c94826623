"""Thinking between two tags, such as `<think>` and `</think>`, at the start of a reply."""

from jaxserve.chat.formats.base import EarlyCall, ReasoningFormat, Thinking
from jaxserve.chat.lark import GAP, Grammar, literal
from jaxserve.chat.parser import ReplyParser
from jaxserve.chat.reader import Waiting


class ThinkTags(ReasoningFormat):
    def __init__(
        self, opening: str = "<think>", closing: str = "</think>", label: str = ""
    ) -> None:
        """A `label` follows the opening, and is no part of the thought."""
        self.opening, self.closing, self._label = opening, closing, label
        self.markers = opening, closing

    def is_known_to(self, template: str) -> bool:
        return self.opening in template or self.closing in template

    def thinking_after(self, prompt: str) -> Thinking:
        ending = prompt.rstrip()
        if ending.endswith(self.closing):
            return Thinking.NEVER
        has_begun = ending.endswith(self.opening + self._label.rstrip())
        return Thinking.BEGUN if has_begun else Thinking.MAY

    def read(
        self, thinking: Thinking, early_call: EarlyCall | None, reply: ReplyParser
    ) -> Waiting[None]:
        reader, start = reply.reader, reply.reader.mark()
        if (yield from reader.take_each(self.opening)):
            yield from reader.take(self._label)
        elif thinking is not Thinking.BEGUN:
            reader.rewind(start)
            return
        endings = [self.closing, early_call.opening + "\n"] if early_call else [self.closing]
        ending = yield from reader.pass_until(endings, reply.add_reasoning)
        if early_call and ending == endings[1]:
            # Calls are left to be read only if the reply ends with them. Otherwise they are drafts.
            pieces = [ending]
            is_closed = yield from reader.pass_until([self.closing], pieces.append)
            rest = "".join(pieces)
            if rest.rstrip().endswith(early_call.closing) and not (
                is_closed or reader.is_cut_short
            ):
                reader.text = rest
                return
            reply.add_reasoning(rest)
        yield from reader.take_run()

    def thought_then(
        self,
        grammar: Grammar,
        thinking: Thinking,
        rest: str,
        budget: int | None,
        early_call: EarlyCall | None = None,
    ) -> str:
        rest, thought = grammar.rule(rest), grammar.new_name()
        if budget is None:
            body = f"{grammar.until(self.closing)} {GAP} {rest}"
        else:
            body = f"{grammar.tokens_until(self.closing, budget)} {GAP} {rest}"
        if early_call:
            opening = grammar.until(early_call.opening, then="\n")
            body += f" | {opening} {early_call.rule} ({thought} | {GAP})"
        grammar.define(thought, body)
        if thinking is Thinking.BEGUN:
            return thought
        label = literal(self._label) if self._label else ""
        return f"({grammar.opened_by(self.opening)} {label} {thought} | {rest})"
