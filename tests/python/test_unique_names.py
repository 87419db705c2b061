"""The check that `make lint` runs for types that are defined twice."""

from tools import unique_names


def check(tmp_path, *sources):
    for number, source in enumerate(sources):
        (tmp_path / f"{number}.h").write_text(source)
    return unique_names.main([str(file) for file in sorted(tmp_path.iterdir())])


def within(namespace, text):
    return f"namespace {namespace}{' ' * bool(namespace)}{{\n{text}\n}}  // namespace {namespace}\n"


def test_a_type_that_two_files_define_is_named_with_both_places(tmp_path, capsys):
    first = within("a", within("b", "class Group final : Base {\n};"))
    assert check(tmp_path, first, within("a::b", "struct Group {\n};")) == 1
    assert f"a::b::Group is defined in {tmp_path}/0.h:3 and {tmp_path}/1.h:2" in capsys.readouterr().out
    assert check(tmp_path, within("a", "using Cost = int;"), within("a", "struct Cost {\n};")) == 1


def test_declarations_nested_types_and_other_namespaces_do_not_count(tmp_path):
    group = "struct Group {\n};"
    others = [within("a", "class Group;"), within("a", "class Outer {\n  struct Group {};\n};"), within("b", group)]
    assert check(tmp_path, within("a", group), *others, *[within("a", within("", group))] * 2) == 0
