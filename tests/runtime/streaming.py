"""Helpers for tests of streamed text."""


class RecordingListener:
    def __init__(self):
        self.chunks, self.discarded_texts = [], []

    @property
    def text(self):
        return "".join(self.chunks)

    def write_text(self, text):
        self.chunks.append(text)

    def reset_text(self):
        self.discarded_texts.append(self.text)
        self.chunks = []
