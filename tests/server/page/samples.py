"""Texts and names that the page's tests share."""

KEY = "ключ-1"
MARKUP = "<img src=x onerror='window.ran=1'><script>window.ran=1</script><b>&amp;</b>"
CODE = 'if a < b:\n    print("<b>' + "wide " * 30 + '</b>")'
MARKDOWN = f"# Title\n\n- **bold** and `code`\n\n```python\n{CODE}\n```\n\n| a | b |\n| - | -: |\n| 1 | 2 |"
STEPS = ("prefill", "plan", "ahead", "draft", "backup")
LONG = "One two three four five six seven eight nine ten."
