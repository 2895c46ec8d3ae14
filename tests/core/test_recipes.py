import pytest

from sparseattn_core.recipes import BaseRecipe

_START = "model: m\nprompts: p\n"
_ALIASES = "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_recipe_is_the_same_in_any_encoding_and_finds_files_beside_it(tmp_path, encoding, newline):
    (tmp_path / "雨.txt").touch()
    (tmp_path / "r.yaml").write_text("model: m\nprompts: 雨.txt\nmethod:\n  a: [1, 2]\n", encoding, newline=newline)
    expected = BaseRecipe(model="m", prompts=str(tmp_path / "雨.txt"), method={"a": [1, 2]})
    assert BaseRecipe.load(tmp_path / "r.yaml", "sinksparse") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(_START + "dtyp: float16", "unknown key 'dtyp'", id="misspelt"),
        pytest.param(_START + "method:\n  a: 1\nmethod:\n  b: 2", 'line 5, .* duplicate key "method"', id="twice"),
        pytest.param("", "valid dictionary", id="empty"),
        pytest.param("model: 2025-13-45", "not valid YAML", id="no date"),
        pytest.param("model: !!python/object/apply:print []", "not valid YAML", id="code"),
        pytest.param("[" * 2000, "not valid YAML", id="deep"),
        pytest.param(_START + "method:\n  a0: &a0 [1]\n" + _ALIASES, "one value, or a list", id="aliases"),
        pytest.param("#" * 70_000, "over the limit", id="long"),
    ],
)
def test_a_bad_recipe_is_named(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        BaseRecipe.load(tmp_path / "r.yaml", "sinksparse")
