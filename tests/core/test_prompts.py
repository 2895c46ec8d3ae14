import json

import pytest

from sparseattn_core.prompts import load_prompts

PROMPTS = ['a cat, "asleep"; at noon', "雨中的城市", "=1+1 <script>"]
FILES = {
    "set.txt": "\n\n".join(PROMPTS) + "\n",
    "set.jsonl": "".join(json.dumps({"id": 1, "Prompt": p}, ensure_ascii=False) + "\n\n" for p in PROMPTS),
    "joined.txt": "\n\ufeff".join(PROMPTS),
    "titled.csv": 'Table 1\nprompt\n"a cat, ""asleep""; at noon"\n雨中的城市\n=1+1 <script>',
    "title.csv": 'Prompts,,\nid,prompt,seed\n1,"a cat, ""asleep""; at noon",7\n2,雨中的城市,8\n3,=1+1 <script>,9',
    "titles.csv": 'Prompt\nMay\n\nid;text\n1;"a cat, ""asleep""; at noon"\n2;雨中的城市\n3;=1+1 <script>',
    "lone.csv": 'Prompts\nprompt\n"a cat, ""asleep""; at noon"\n雨中的城市\n=1+1 <script>',
    "one.tsv": "\n".join(["prompt", *PROMPTS]),
    "excel.tsv": 'id\tprompt\n1\t"a cat, ""asleep""; at noon"\n2\t雨中的城市\n3\t=1+1 <script>',
    "keyed.json": json.dumps({p[:9]: {"caption": p, "dimension": ["color"]} for p in PROMPTS}),
    "named.json": json.dumps({"name": "mine", "prompts": PROMPTS}),
    "set.json": json.dumps(PROMPTS),
    "vbench.JSON": json.dumps([{"prompt_en": p, "dimension": ["color"]} for p in PROMPTS], indent=1),
    "set.csv": 'id,PROMPT\n1,"a cat, ""asleep""; at noon"\n\n2,雨中的城市\n3,=1+1 <script>\n',
    "excel.csv": 'id;Caption\n1;"a cat, ""asleep""; at noon"\n2;雨中的城市\n3;=1+1 <script>\n;\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_every_format_and_encoding_gives_the_same_prompts(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert load_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("set.txt", b" \n\n", "no prompts"),
        ("set.txt", b"caf\xe9 noir", "Save it as UTF-8"),
        ("set.jsonl", b'"one"\n{"prompt": }', "line 2"),
        ("set.json", b'[{"title": "x"}]', "no prompt field"),
        ("set.json", b"[1]", "must be a string"),
        ("set.json", b'["half \\ud83d"]', "broken character after 'half '"),
        pytest.param("set.json", b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("set.txt", b"a\n" * 100_001, "100,001 prompts, and the limit is 100,000", id="many"),
        pytest.param("set.csv", b"a\n" * 2_000_001, "2,000,001 lines", id="lines"),
        pytest.param("set.txt", b"a" * 1_000_001, "characters in a prompt", id="long"),
        ("set.csv", b'id,prompt\n1,ok\n2,"a cat\n3,a dog\n', "line 3, has a stray quote"),
        ("set.json", b'{"1": "a cat"}', "a JSON list"),
        ("set.csv", b"Prompts,,\nid,title,seed\n1,x,7", "line 2, has more cells than the header on line 1"),
        ("set.csv", b"a cat\na sign, text, neon\nfoo,bar", "no prompt column"),
        ("set.csv", b"id,title\n1,x", "no prompt column"),
        ("set.csv", b"prompt\na cat, asleep", "Quote a prompt"),
    ],
)
def test_a_bad_set_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load_prompts(tmp_path / name)


@pytest.mark.parametrize("prompts", [['"OPEN" in neon', "a dog"], ['"a cat', 'a ruler of 12"'], ["text", "caption"]])
def test_a_tsv_that_quotes_nothing_keeps_its_quotes_and_its_rows(tmp_path, prompts):
    for rows in ([f"{n}\t{prompt}" for n, prompt in enumerate(["Prompt", *prompts])], ["prompt", prompts[0]]):
        (tmp_path / "set.tsv").write_text("\n".join(rows))
        assert load_prompts(tmp_path / "set.tsv") == prompts[: len(rows) - 1]


def test_a_bundled_set_is_found_by_name():
    assert len(load_prompts("small-wan")) == 6
    with pytest.raises(ValueError, match=r"one of: .*small-wan"):
        load_prompts("small-van")


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "set.txt").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(ValueError, match="over the limit of 67,108,864 bytes"):
        load_prompts(tmp_path / "set.txt")
