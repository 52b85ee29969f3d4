"""The text that a model must write after its served prompt to give one of the assistant's turns.

A template writes a finished conversation otherwise than the prompt of its last turn: it may drop
the reasoning, move the system message, or leave out what the prompt ends with.
"""

import re
from dataclasses import replace

from thinkrl.data.chat.messages import Conversation
from thinkrl.data.chat.template import MARKER, THINKING_SWITCHES, ChatTemplate
from thinkrl.data.records import Message
from thinkrl.utils import reasoning
from thinkrl.utils.errors import InputError
from thinkrl.utils.reasoning import CLOSING, OPENING
from thinkrl.utils.sequences import common_prefix_length

_EMPTY_THOUGHT = re.compile(rf"\s*(?:{OPENING.pattern})?\s*(?:{CLOSING.pattern})\s*")
_TEXT_LEFT_OUT = "the chat template leaves out the assistant's text. Set model.chat_template."
_WHOLE_TAGS = re.compile(r".*[>\]\s]", re.DOTALL)


def turn_text(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    """Return what follows `prompt`, the rendering of `history`, up to the conversation's end.

    Raises:
        InputError: The template cannot write all of the turn.
    """
    if "tool_calls" in turn:
        with_turn = history.with_messages(*history.messages, turn)
        template.check_shows(with_turn, len(history.messages), as_prompt=False)
    content = turn["content"]
    is_inline = "reasoning_content" not in turn and _starts_with_reasoning(content, template)
    end = reasoning.end_of_reasoning(content) if is_inline else 0
    thought = turn.get("reasoning_content") or reasoning.split_thought(content[:end]).reasoning
    if thought and reasoning.rules_out_reasoning(prompt):
        raise InputError(_why_no_reasoning(template, history))
    bare = {k: v for k, v in turn.items() if k != "reasoning_content"}
    if end:
        bare["content"] = content[end:].lstrip("\n")
    if not thought:
        text = _whole(template, history, prompt, bare if template.has_reasoning else turn)
        text = _without_thought(text, prompt)
        if is_inline and not end and CLOSING.search(text):
            raise InputError("a turn's reasoning is never closed. Repair or remove the row.")
        return text
    called = [call["function"]["name"] for call in turn.get("tool_calls", ()) if end]
    for version in (turn, {**bare, "reasoning_content": thought})[: 1 + bool(end)]:
        try:
            text = _written(template, history, prompt, version)
        except InputError:
            continue
        most_closings = max(1, len(CLOSING.findall(content)) + (not end))
        is_whole = all(_holds(text, part) for part in (thought, bare["content"]))
        # Some templates write the content after the calls, and a thought must come before them.
        is_first = not any(name in text[: max(0, text.find(thought))] for name in called)
        if is_whole and is_first and len(CLOSING.findall(text)) <= most_closings:
            return text
    rest = _whole(template, history, prompt, bare)
    if empty := _EMPTY_THOUGHT.match(rest):
        rest = rest[empty.end() :]
    if end:
        return _after_opening(content[: len(content) - len(bare["content"])], prompt) + rest
    marks = next((m for m in reasoning.MARKS if m.opening in template.source), reasoning.THINK)
    space = "\n\n" if marks is reasoning.THINK else ""
    written = f"{marks.opening}\n{thought.strip()}\n{marks.closing}{space}"
    return _after_opening(written, prompt) + rest.lstrip()


def with_reasoning_placed(template: ChatTemplate, message: Message) -> Message:
    """Move reasoning that opens a turn's content to its own key, if the template needs it there.

    That is so if the turn has that key too, or if the template has other marks.
    """
    content, given = message["content"], message.get("reasoning_content")
    if message["role"] != "assistant" or not isinstance(content, str):
        return message
    opened, end = OPENING.match(content.lstrip()), reasoning.end_of_reasoning(content)
    is_foreign = opened and opened[0] not in template.source and template.has_reasoning
    if not (opened and end and (given or is_foreign)):
        return message
    inline = reasoning.split_thought(content[:end]).reasoning
    thoughts = dict.fromkeys(filter(None, (given, inline)))
    placed = {"reasoning_content": "\n\n".join(thoughts)} if thoughts else {}
    return {**message, **placed, "content": content[end:].lstrip("\n")}


def transcript_text(template: ChatTemplate, chat: Conversation) -> str:
    """Return a whole conversation's text, or raise an `InputError` if it lacks the last reply."""
    *earlier, last = chat.messages
    template.check_shows(chat, len(earlier), as_prompt=False)
    if "reasoning_content" in last and not template.has_reasoning:
        opening, closing = reasoning.THINK
        thought = f"{opening}\n{last['reasoning_content'].strip()}\n{closing}\n\n"
        last = {**last, "content": thought + last["content"]}
    text = template.render(chat.with_messages(*earlier, last), as_prompt=False)
    if not _holds(text, reasoning.reply_of(last["content"])):
        raise InputError(_TEXT_LEFT_OUT)
    return text


def _starts_with_reasoning(content: str, template: ChatTemplate) -> bool:
    """The opening mark may be missing, if the closing one is the template's own."""
    first = reasoning.ANY_MARK.search(content)
    return first is not None and (
        not content[: first.start()].strip()
        or (CLOSING.fullmatch(first[0]) is not None and first[0] in template.source)
    )


def _without_thought(text: str, prompt: str) -> str:
    """Close any reasoning that the prompt has opened, and none that it has closed already."""
    empty = _EMPTY_THOUGHT.match(text)
    if reasoning.rules_out_reasoning(prompt):
        return text[empty.end() :] if empty else text
    if (marks := reasoning.opened_by(prompt)) is None or empty:
        return text
    space = "\n" if prompt.endswith("\n") else ""
    return f"{space}{marks.closing}{space * 2}{text}"


def _whole(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    """Return the turn's text, with its content put back where the template has cut it."""
    text = _written(template, history, prompt, turn)
    if not _holds(text, content := _after_opening(turn["content"], prompt)):
        frame = _written(template, history, prompt, {**turn, "content": MARKER})
        if MARKER in frame:
            return frame.replace(MARKER, content)
        if "tool_calls" not in turn:
            raise InputError(_TEXT_LEFT_OUT)
        return f"{content}\n\n{text}"
    return text


def _written(template: ChatTemplate, history: Conversation, prompt: str, turn: Message) -> str:
    whole = template.render(history.with_messages(*history.messages, turn), as_prompt=False)
    if whole.startswith(prompt):
        text = whole[len(prompt) :]
    else:
        *earlier, last = history.messages
        # Gemma 4 puts the text beside a call after its result, where it would pass for this turn.
        earlier = [{**m, "content": ""} if "tool_calls" in m else m for m in earlier]
        marked = [*earlier, {**last, "content": MARKER[::-1]}]
        opening, text = (
            template.render(
                history.with_messages(*messages), as_prompt=messages is marked
            ).rpartition(MARKER[::-1])[2]
            for messages in (marked, [*marked, turn])
        )
        shared = opening[: common_prefix_length(opening, text)]
        if shared != opening:
            shared = match[0] if (match := _WHOLE_TAGS.match(shared)) else ""
        text = text[len(shared) :]
    return _after_opening(text, prompt)


def _after_opening(text: str, prompt: str) -> str:
    """Drop a leading tag such as `<think>`, if the prompt has written it already."""
    tag = re.match(rf"\s*({OPENING.pattern}|<[^<>]+>)\s*", text)
    return text[tag.end() :] if tag and prompt.rstrip().endswith(tag[1]) else text


def _holds(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())


def _why_no_reasoning(template: ChatTemplate, history: Conversation) -> str:
    def turns_it_on(name: str) -> bool:
        asking = replace(history, options={**history.options, name: True})
        return not reasoning.rules_out_reasoning(template.render(asking, as_prompt=True))

    fix = "Remove the reasoning"
    if name := next(filter(turns_it_on, THINKING_SWITCHES), None):
        fix = f"Set data.chat_template_options.{name}=true, or the row's chat_template_kwargs"
    return f"a turn has reasoning, but the chat template has thinking off. {fix}."
