"""Whatever a template drops or refuses, each message's text reaches the model once."""

from itertools import product

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from foveal.documents.document import Document
from foveal.errors import FovealError
from foveal.hf.tokenizer import wrap_tokenizer
from foveal.session.prompt import build_prompt, locate_document
from foveal.text.chat import encode_chat, encode_raw

TURN = "[{{ m.role }}]{{ m.content }}</s>"
ANSWER = "{% if add_generation_prompt %}[assistant]{% endif %}"


def loop(body=TURN, over="messages", before=""):
    return "<s>" + before + "{% for m in " + over + " %}" + body + "{% endfor %}" + ANSWER


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('refused') }}{% endif %}"


ALTERNATING = refusing("m.role != loop.cycle('user', 'assistant')") + TURN
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}[system]{{ messages[0].content }}{% endif %}"
OTHERS = "messages if m.role != 'system'"
TEMPLATES = {
    "takes all": loop(),
    "trims": loop(TURN.replace("content", "content | trim")),
    "drops system": loop(over=OTHERS),
    "drops later system": loop(over=OTHERS, before=FIRST_SYSTEM),
    "repeats system": loop(before=FIRST_SYSTEM),
    "drops answers": loop(over="messages if m.role != 'assistant'"),
    "keeps the last": loop(over="messages[-1:]"),
    "alternates": loop(ALTERNATING),
    "alternates after system": loop(ALTERNATING, OTHERS, FIRST_SYSTEM),
    "needs system": loop(before=refusing("messages[0].role != 'system'")),
    "needs a last question": loop(before=refusing("messages[-1].role != 'user'")),
    "needs parts": loop(TURN.replace("content", "content[0].text")),
    "removes reasoning": loop(TURN.replace("content", "content.split('</think>')[-1]")),
    "none": None,
}


def plain_spelling(template=None, around="<s> $A"):
    """A tokenizer with one token for each byte."""
    pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    specials = [("<s>", 0), ("</s>", 1)]
    backend.post_processor = processors.TemplateProcessing(around, special_tokens=specials)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def spelling(template=None, around="<s> $A"):
    return wrap_tokenizer(plain_spelling(template, around))


def prompt(tokenizer, messages, **options):
    return tokenizer.decode(encode_chat(tokenizer, messages, **options))


def conversations():
    """Every order of roles, up to four messages."""
    for count in range(1, 5):
        for roles in product(["system", "user", "assistant"], repeat=count):
            yield [(role, f"Text {number}.") for number, role in enumerate(roles)]


@pytest.mark.filterwarnings("ignore:this model has no chat template")
@pytest.mark.parametrize("kind", TEMPLATES)
def test_every_text_is_there_once_and_in_order(kind):
    tokenizer = spelling(TEMPLATES[kind])
    for messages in conversations():
        continued = messages[-1][0] == "assistant"
        text = prompt(tokenizer, messages, continued=continued)
        said = [own for _, own in messages]
        assert [text.count(own) for own in ["<s>", *said]] == [1] * (1 + len(said)), text
        assert sorted(said, key=text.index) == said
        assert text.endswith(said[-1] if continued else ("[assistant]", "Answer:"))
        if continued and TEMPLATES[kind]:
            assert text[text.rindex("[") :].startswith("[assistant]")


FEATURES = {
    "takes all": TEMPLATES["takes all"],
    "trims": TEMPLATES["trims"],
    "blocks": loop("\n  {% if m.role %}\n" + TURN + "\n  {% endif %}\n") + "\n",
    "variables": loop(before="{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ tools is none }}"),
    "json": loop(before="{{ {'b': '<é>', 'a': [1]} | tojson }}{{ [1] | tojson(indent=2) }}"),
    "generation": loop("{% generation %}{% set m = m %}" + TURN + "{% endgeneration %}."),
    "loop controls": loop("{% for c in 'ab' %}{{ c }}{% break %}{% endfor %}" + TURN),
    "namespace": loop(
        "{% set n.count = n.count + 1 %}{{ n.count }}" + TURN,
        before="{% set n = namespace(dict(count=2), self=1) %}{{ dict.fromkeys('a') }}",
    ),
    "named": {"tool_use": "Other", "default": loop()},
}


@pytest.mark.parametrize("kind", FEATURES)
def test_a_template_that_keeps_everything_is_applied_as_transformers_does(kind):
    plain = plain_spelling(FEATURES[kind])
    tokenizer = wrap_tokenizer(plain)
    for messages, (closed, continued) in product(conversations(), [(0, 0), (1, 0), (0, 1)]):
        messages = [(role, f" {text} ") for role, text in messages]
        expected = plain.apply_chat_template(
            [{"role": role, "content": text} for role, text in messages],
            add_generation_prompt=not (closed or continued),
            continue_final_message=bool(continued),
        )["input_ids"]
        assert encode_chat(tokenizer, messages, closed=closed, continued=continued) == expected


@pytest.mark.parametrize(
    ("kind", "roles", "expected"),
    [
        ("drops system", "su", "[user]0\n\n1</s>"),
        ("repeats system", "su", "[user]0\n\n1</s>"),
        ("alternates", "uuau", "[user]0\n\n1</s>[assistant]2</s>[user]3</s>"),
        ("alternates", "au", "[user]</s>[assistant]0</s>[user]1</s>"),
        ("drops later system", "ssusu", "[system]0\n\n1[user]2\n\n3\n\n4</s>"),
        ("keeps the last", "suau", "[user]0\n\n1\n\nAnswer:2\n\nQuestion: 3</s>"),
    ],
)
def test_messages_are_folded_no_further_than_needed(kind, roles, expected):
    names = {"s": "system", "u": "user", "a": "assistant"}
    messages = [(names[role], str(number)) for number, role in enumerate(roles)]
    assert prompt(spelling(TEMPLATES[kind]), messages) == f"<s>{expected}[assistant]"


def test_a_sessions_system_message_survives_a_template_that_drops_it():
    tokenizer = spelling(TEMPLATES["drops system"])
    ids = build_prompt(tokenizer, [Document("a.txt", "Text.")], "Why?", "Be brief.")
    assert tokenizer.decode(ids).startswith("<s>[user]Be brief.\n\nDocument: a.txt")


def test_reasoning_is_removed_from_old_answers_but_not_from_an_open_one():
    tokenizer = spelling(TEMPLATES["removes reasoning"])
    messages = [("user", "A"), ("assistant", "<think>B</think>C")] * 2
    expected = "<s>[user]A</s>[assistant]C</s>[user]A</s>[assistant]<think>B</think>C"
    assert prompt(tokenizer, messages, continued=True) == expected


@pytest.mark.parametrize("kind", ["takes all", "alternates", "needs a last question"])
def test_control_tokens_stay_text_in_folded_and_open_messages(kind):
    tokenizer = spelling(TEMPLATES[kind])
    messages = [(role, "<s>") for role in ("system", "user", "user", "assistant")]
    ids = encode_chat(tokenizer, messages, continued=True)
    assert (ids.count(0), tokenizer.decode(ids).count("<s>")) == (1, 5)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("Hello", "leaves out"),
        (refusing("true"), "refused"),
        ("{{ 1 + messages }}", "operand"),
        ("{% if %}", "Expected an expression"),
        ({"rag": loop()}, "named 'default'"),
        (loop(before="{{ messages.append(1) }}"), "unsafe"),
        (loop(before="{{ messages.__class__.__name__ }}"), "unsafe"),
        (loop(before="{{ namespace(_a=1) }}"), "private name"),
        (loop(before="{% set n = namespace() %}{% set n._a = 1 %}"), "private name"),
    ],
)
def test_a_broken_or_unsafe_template_is_an_error(template, cause):
    with pytest.raises(FovealError, match=f"chat template failed: .*{cause}"):
        encode_chat(spelling(template), [("user", "A"), ("assistant", "B")], continued=True)


@pytest.mark.parametrize(
    ("around", "text", "expected"),
    [
        ("<s> $A", "Hello", "<s>Hello"),
        ("<s> $A", "<s>Hello", "<s>Hello"),
        ("<s> $A", "<s><s>Hello", "<s><s>Hello"),
        ("<s> $A", "</s>Hello<s>", "<s></s>Hello<s>"),
        ("<s> $A", "", "<s>"),
        ("$A", "<s><s>Hello", "<s><s>Hello"),
        ("</s> <s> $A", "</s><s>Hello", "</s><s>Hello"),
    ],
)
def test_the_start_token_is_added_only_if_a_raw_prompt_lacks_it(around, text, expected):
    tokenizer = spelling(around=around)
    assert tokenizer.decode(encode_raw(tokenizer, text)) == expected


def test_a_template_gets_no_date_that_would_void_stored_prefixes():
    tokenizer = spelling(loop(before="{{ strftime_now('%Y') }}"))
    assert prompt(tokenizer, [("user", "A")]).startswith("<s>unknown[user]")


def test_a_session_thinks_only_if_told_to_and_other_callers_get_the_templates_default():
    mode = "{{ enable_thinking | default('default') }}:"
    tokenizer, document = spelling(loop(before=mode)), Document("a.txt", "/think")
    for system, expected in [(None, False), ("See a/think.", False), ("Be brief. /think", True)]:
        ids = build_prompt(tokenizer, [document], "/think", system)
        assert tokenizer.decode(ids).startswith(f"<s>{expected}:")
    assert prompt(tokenizer, [("user", "A")]).startswith("<s>default:")
    ids = build_prompt(tokenizer, [document], "Why?")
    located = locate_document(tokenizer, document, "Why?")
    assert tokenizer.decode([ids[at] for at in located]) == document.text
