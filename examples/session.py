"""Two independent questions about one document, which is read once. Run it twice."""

from pydoc_data.topics import topics

import foveal

document = foveal.Document("reference.txt", topics["assert"] + topics["assignment"])
session = foveal.Session("HuggingFaceTB/SmolLM2-135M-Instruct", documents=[document])
for question in ("What does the assert statement do?", "What is an assignment statement for?"):
    answer = session.ask(question, max_new_tokens=60)
    print(f"{question}\n{answer.text}")
    print(f"({answer.cached_tokens} of {answer.prompt_tokens} prompt tokens were cached)\n")
    session.reset()
