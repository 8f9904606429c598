"""Read a page as a browser would."""

from html.parser import HTMLParser

MARKUP = ['<img src=x onerror="alert(1)">', "=_$\\frac{ & </script>"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
