"""A question that is put to every part of the documents, before it is answered from the notes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from foveal.documents.excerpt import section
from foveal.progress import Step
from foveal.session.answer import Answer, Prompt
from foveal.session.coverage import Coverage
from foveal.session.history import History
from foveal.session.pace import Pace
from foveal.session.parts import Part, packed
from foveal.session.prompter import Plan, Prompter
from foveal.session.question import Question

# Gives a prompt's whole answer, and tells meanwhile how many of its tokens are read, of how many.
Answerer = Callable[[Prompt, Callable[[int, int], None]], Answer]

_NOTE_TOKENS = 256
# These come after the text, so that a later question finds every part in the prefix store. A small
# model that is asked for notes, or told that it may find nothing, misses more facts.
TAKE_NOTES = "{question}\n\nAnswer briefly, from the text above alone."
_MERGE_NOTES = (
    "{question}\n\nMerge the notes above into one brief note that keeps every name and number "
    "that bears on the question."
)
_COMBINE = "Each note above is on only one part of the documents. Combine all of them to answer."


def note_tokens(size: int) -> int:
    """The longest note on a part of this size. Merging such notes always shortens them."""
    return min(_NOTE_TOKENS, size // 4)


@dataclass(frozen=True)
class _Note:
    first: int  # The numbers of the parts that it is about.
    last: int
    text: str
    cuts: int  # How many of the answers behind it ran into their limit.

    @property
    def section(self) -> str:
        is_one = self.first == self.last
        parts = f"part {self.first}" if is_one else f"parts {self.first}-{self.last}"
        return f"Notes on {parts}:\n\n{self.text.strip()}"


@dataclass(frozen=True)
class Survey:
    prompter: Prompter
    question: Question
    history: History
    parts: Sequence[Part]
    size: int  # The most tokens in a part, and in the notes that one prompt holds.

    def carry_out(self, answerer: Answerer) -> Plan:
        """Takes the notes, and returns the prompt for the answer. It changes nothing on the way."""
        answers = self._take_notes(answerer)
        notes = [_Note(n, n, x.text, x.finish_reason != "stop") for n, x in enumerate(answers, 1)]
        while len(groups := self._grouped(notes)) > 1:
            notes = []
            with Step("Combining the notes", len(groups), "groups") as step:
                for group in groups:
                    notes.append(self._merge(group, answerer) if len(group) > 1 else group[0])
                    step.advance()
        sections = [*(note.section for note in notes), _COMBINE]
        plan = self.prompter.fit(
            self.question, self.history, lambda turns: [*[()] * len(turns), sections]
        )
        tokens, cuts = sum(part.tokens for part in self.parts), sum(note.cuts for note in notes)
        files = len({excerpt.document for part in self.parts for excerpt in part.excerpts})
        read = Coverage("parts", tokens, tokens, files, files, parts=len(answers), cut_notes=cuts)
        return replace(plan, prompt=replace(plan.prompt, read=read, parts=tuple(answers)))

    def _take_notes(self, answerer: Answerer) -> list[Answer]:
        answers, sizes = list[Answer](), [part.tokens for part in self.parts]
        pace, done = Pace(sizes, note_tokens(self.size)), 0

        def show(read: int, total: int) -> None:
            pace.reading(read, total)
            step.seconds_left = pace.seconds_left()
            # The last quarter of a part's stretch of the bar is for its note.
            step.update(done + sizes[len(answers)] * read // total * 3 // 4)

        with Step("Reading every part", sum(sizes)) as step:
            for number, part in enumerate(self.parts, 1):
                step.remark = f"part {number} of {len(self.parts)}"
                prompt = self._prompt([section(x) for x in part.excerpts], TAKE_NOTES)
                answers.append(answerer(replace(prompt, excerpts=part.excerpts), show))
                pace.noted()
                step.seconds_left = pace.seconds_left()
                step.update(done := done + part.tokens)
        return answers

    def _grouped(self, notes: Sequence[_Note]) -> list[list[_Note]]:
        sizes = [self.prompter.count(note.section) for note in notes]
        return packed(notes, sizes, self.size, least=2)

    def _merge(self, notes: Sequence[_Note], answerer: Answerer) -> _Note:
        prompt = self._prompt([note.section for note in notes], _MERGE_NOTES)
        answer = answerer(replace(prompt, opening=()), lambda done, total: None)
        cuts = sum(note.cuts for note in notes) + (answer.finish_reason != "stop")
        return _Note(notes[0].first, notes[-1].last, answer.text, cuts)

    def _prompt(self, sections: Sequence[str], request: str) -> Prompt:
        text = request.format(question=self.question.text)
        question = Question(text, max_new_tokens=note_tokens(self.size), may_reason=False)
        return self.prompter.opened_by(sections, question).prompt
