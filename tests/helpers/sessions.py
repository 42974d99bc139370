"""Documents for sessions, and a look at what their model is shown."""

import foveal

from helpers.text import prose

WINDOW = 1024
FACTS = {
    "vault.txt": "The zebra vault opens with code 7391.",
    "ship.txt": "The quokka ship is named Marigold.",
    "lamp.txt": "The walrus lamp burns blue.",
}


def filed(name, number, characters, fact=""):
    """A document of its own prose, with a fact in the middle."""
    text = prose((number + 1) * characters)[number * characters :]
    middle = text.index(" ", characters // 2)
    return foveal.Document(name, f"{text[:middle]}\n\n{fact}\n\n{text[middle:]}")


def library(characters=4000):
    """By default, four times as long as `WINDOW`."""
    return [filed(name, at, characters, fact) for at, (name, fact) in enumerate(FACTS.items())]


def watch_prompts(model, monkeypatch):
    """A list that gains the text of each prompt that a `SharedModel` is given from now on."""
    prompts, engine = [], model.engine
    submit = engine.submit

    def watched(request, handle):
        prompts.append(engine.tokenizer.decode(request.prompts[0]))
        return submit(request, handle)

    monkeypatch.setattr(engine, "submit", watched)
    return prompts


def ask(session, question, **options):
    return session.ask(question, **{"max_new_tokens": 3} | options)


def read_again(answer):
    return answer.prompt_tokens - answer.cached_tokens
