from foveal.engine.sample import reference_text


def prose(characters):
    return reference_text()[:characters]
