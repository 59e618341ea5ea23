"""Parse the output of `explain --html`."""

from html.parser import HTMLParser

# Markup and a terminal escape sequence, which all output must show as text.
INJECTION_PAYLOAD = (
    '</title><script>document.title="run"</script><img src=x onerror=alert(1)>\x1b[31m'
)


class ParsedPage(HTMLParser):
    """The `tags`, the names of the `attributes`, and the `text` of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data
