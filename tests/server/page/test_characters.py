"""No character that carries meaning vanishes from a reply."""

import random
import re

from playwright.sync_api import expect

from tests.server.browser import DONE, chunk
from tests.server.page.samples import MARKDOWN

# Draws each text as a reply is drawn, and gives what a reader sees of it and the elements that it has.
DRAW = """async (texts) => {
  const { renderMarkdown } = await import("./static/markdown.js");
  const place = document.querySelector("#log").appendChild(document.createElement("div"));
  place.className = "text";
  return texts.map((text) => {
    place.replaceChildren(...renderMarkdown(text));
    const marked = place.querySelectorAll("em, strong, s, a, code, h1, h2, h3, li, td, blockquote, hr");
    return [place.innerText, [...marked].map((one) => `${one.localName}:${one.textContent.trim()}`)];
  });
}"""

WITHIN_A_LINE = [
    "2*3*4 = 24",
    "2**3**4 and a**2 + b**2",
    "(a+b)*(c+d)*(e+f)",
    "长*宽*高",
    "__init__ and __name__ == '__main__'",
    "_private and coef_",
    "f(*args, **kwargs)*2",
    "rm *.o core*",
    "char *s = (char*)p",
    """["*", "*"] or '**' and '**'""",
    "ls src/**/*.py *test*.txt",
    "/*comment*/ ^a.*b.*$",
    r"\(a^2\) and \[x_1\] and \{1\}",
    r"$x^*$ and $y^*$, 5\% \\ 6\,7",
    r"\\server\share\*.txt C:\_a\.b",
    r"\d+\.\d+\$",
    "handlers[0]() and f[i](x)",
    "[](https://a.example)",
    '[a](https://a.example "its title")',
    "Ada <ada@a.example> <https://a.example/%41>",
    "a~~b~~c &lt;",
    "a    b",
]
WHOLE_BLOCKS = [
    "def f(x):\n    if x:\n        return `a`\n    return 2",
    "class A:\n\n    def a(self):\n        pass\n\n    def b(self):\n        # why\n        pass",
    "if (a) {\n  b();\n\n  c();\n}",
    "func main() {\n\tgo()\n}",
    "services:\n  web:\n    ports:\n      - 80\n  db:\n  - x",
    "# Install it\npip install x",
    "x = 1\n# Then print\nprint(x)",
    "# Load the data\n\ndata = load()",
    "# of items: 5",
    "gcc a.c \\\n -o a",
    ">>> 1 + 1\n2",
    ">= 3",
    "- old\n+ new",
    "  12\n+ 30\n====\n  42",
    "So\n$$\na\n- b\n=\nc\n$$",
    "\\[\nx\n* y\n\\]",
    "*\n**\n***\n****",
    "* * *\n* * *",
    "_ _ _ _",
    "* * * * * run.sh",
    "/**\n * Why.\n */",
    "42.",
    "1945. That was the year.",
    "#",
    "-",
    ">",
    "[1]: https://a.example",
    "| a | b |\n| - | - |\n| or | x || y |",
]
MARKED = {
    "**Bold:** *it*, (**a**), **AI**-based, ~~no~~.": ["strong:Bold:", "em:it", "strong:a", "strong:AI", "s:no"],
    "***both*** **`a`** **2*3**": ["em:both", "strong:both", "strong:a", "code:a", "strong:2*3"],
    "这是**重点**内容": ["strong:重点"],
    "[the *docs* [1]](https://a.example/a_(b))": ["a:the docs [1]", "em:docs"],
    "# Title\nSome text.\n## Part\ntext\n\n---\n> said": ["h1:Title", "h2:Part", "hr:", "blockquote:said"],
    "Steps:\n  - one\n    more\n  * two": ["li:one\nmore", "li:two"],
    "1. **Run**\n   ```sh\n   ls\n   ```": ["li:Run\n    shCopy\n    ls", "strong:Run", "code:ls"],
    "Table:\n| a |\n| - |\n| x \\| y |": ["td:x | y"],
    "# Sum\n\n**So** 1 + 1 = 2\n   *and so on*": ["h1:Sum", "strong:So", "em:and so on"],
    "Code:\n\n    a = 1": ["code:a = 1"],
}


def lines(text):
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def test_sums_code_and_formulas_read_as_they_were_written(chat):
    texts = [*WITHIN_A_LINE, *WHOLE_BLOCKS]
    seen = [lines(text) for text, _ in chat.page.evaluate(DRAW, texts)]
    assert [(text, got) for text, got in zip(texts, seen, strict=True) if got != lines(text)] == []


def test_they_do_so_amid_markdown_too(chat):
    frames = ("**So** {} is *it*", "- {}", "1. a\n   - {}", "> {}", "## See {}", "| a |\n| - |\n| {} |")
    cases = [(frame.format(text), " ".join(text.split())) for frame in frames for text in WITHIN_A_LINE]
    seen = chat.page.evaluate(DRAW, [framed for framed, _ in cases])
    assert [case for case, (got, _) in zip(cases, seen, strict=True) if case[1] not in " ".join(got.split())] == []


def test_what_is_meant_as_markdown_is_still_drawn(chat):
    assert [marked for _, marked in chat.page.evaluate(DRAW, list(MARKED))] == list(MARKED.values())


def test_no_mix_of_marks_hides_a_word_or_a_backslash(chat):
    pieces = ["\n", "\n\n", " ", "    ", "\t", "- ", "> ", "# ", "1. ", "```", "$$", "\n|a|\n|-|\n", "]: ", "W", "W"]
    pieces += [*"*_`[]()|<>=+{", "\\W"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 30))) for _ in range(600)] + ["> " * 200 + "W"]
    for text, (seen, _) in zip(texts, chat.page.evaluate(DRAW, texts), strict=True):
        assert re.findall(r"[W\\]", seen) == re.findall(r"[W\\]", text), text


def test_a_list_keeps_its_own_numbers_and_its_minus(chat):
    chat.answer_with(chunk("3. c\n7. g\n2. b\n\n10\n- 3") + DONE)
    chat.ask("Hi")
    assert chat.answers.locator("ol li").evaluate_all("all => all.map(one => one.value)") == [3, 7, 2]
    expect(chat.answers.locator("ul li")).to_have_css("list-style-type", re.compile("\N{EN DASH}"))


def test_plain_text_shows_every_character_and_outlives_a_reload(chat):
    chat.answer_with(chunk(MARKDOWN) + DONE)
    chat.ask("Hi")
    chat.page.get_by_label("Plain text").check()
    chat.page.reload()
    expect(chat.answers).to_contain_text("**bold**")
    assert chat.answers.inner_text() == MARKDOWN
    chat.colour_tokens()
    expect(chat.page.get_by_label("Plain text")).not_to_be_checked()
