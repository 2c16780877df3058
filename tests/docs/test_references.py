"""The manual names what the code has, and its links lead somewhere."""

import inspect
import re
import tomllib

import pytest
import typer

import fleetlearn
from fleetlearn.cli.app import app
from fleetlearn.methods import BUILT_IN
from tests.docs.pages import PAGES, ROOT, SETTINGS_TABLES, blocks, prose, settings_tables, text

COMMANDS = typer.main.get_command(app).commands


def spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def words(page):
    return {word for span in spans(page) for word in re.findall(r"--[\w-]+|\w+", span)}


def options(command):
    return {name for parameter in COMMANDS[command].params for name in parameter.opts if name.startswith("--")}


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize(("page", "tables"), settings_tables().items(), ids=list(settings_tables()))
def test_the_tables_of_settings_are_the_codes(page, tables):
    assert SETTINGS_TABLES.search(text(page))[0].strip().splitlines() == tables.splitlines()


def test_keys_that_the_prose_names_exist():
    keys = set(re.findall(r"^\| `(\w+\.\w+)`", "".join(settings_tables().values()), re.MULTILINE))
    tables = "|".join({key.split(".")[0] for key in keys})
    named = {(page, key[0]) for page in PAGES for span in spans(page) if (key := re.match(rf"({tables})\.\w+", span))}
    assert {(page, key) for page, key in named if key not in keys and not key.endswith(".py")} == set()


def test_every_method_command_and_option_is_listed():
    assert [name for name in BUILT_IN if f"\n| `{name}` | " not in text("docs/methods.md").split("\n## ")[0]] == []
    assert COMMANDS.keys() - {span.split()[0] for span in spans("docs/commands.md")} == set()
    listed = words("docs/commands.md") | words("docs/allocate-a-fleet.md")
    assert {word for word in listed if word.startswith("--")} == set().union(*map(options, COMMANDS))


def test_commands_in_the_prose_exist_with_their_options():
    for page in PAGES:
        for _, command, *rest in (span.split() for span in spans(page) if re.match(r"fleetlearn [a-z]", span)):
            assert {word for word in rest if word.startswith("--")} <= options(command), page


def test_benchmarks_and_tests_that_the_prose_names_exist():
    named = {path for page in PAGES for path in re.findall(r"\b(?:benchmarks|tests)/[\w/.-]*\w", prose(page))}
    assert named and {path for path in named if not (ROOT / path).exists()} == set()


def test_the_api_page_has_every_public_name_with_its_arguments_and_members():
    page = "docs/python-api.md"
    assert set(fleetlearn.__all__) - words(page) == set()
    for name in fleetlearn.__all__:
        if inspect.isfunction(function := getattr(fleetlearn, name)):
            bare = [
                each.replace(default=each.empty, annotation=each.empty)
                for each in inspect.signature(function).parameters.values()
            ]
            assert f"{name}{inspect.Signature(bare)}`" in text(page)
    for name in ("Method", "Node", "Link", "Task", "Batch", "Beacon", "Plan"):
        kind = getattr(fleetlearn, name)
        members = {*vars(kind), *inspect.get_annotations(kind)}
        assert {each for each in members if not each.startswith(("_", "model_config"))} - words(page) == set(), name


def test_every_field_of_a_result_is_explained():
    assert fleetlearn.Result.model_fields.keys() - words("docs/results.md") == set()


def test_the_guides_fedprox_is_the_example():
    (code,) = (code for _, code in blocks("docs/write-a-method.md") if "class FedProx" in code)
    assert code in text("examples/fedprox.py")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose(page)):
        file, _, anchor = target.partition("#")
        path = (ROOT / page).parent / file if file else ROOT / page
        assert path.exists() and (not anchor or anchor in anchors(path)), target


def test_the_readme_lists_every_page_and_the_code_names_only_pages_that_exist():
    listed = re.findall(r"^\|.*\]\((docs/[\w-]+\.md)\)", text("README.md"), re.MULTILINE)
    assert sorted(listed) == [page for page in PAGES if page.startswith("docs/")]
    for path in (*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.*")):
        assert set(re.findall(r"docs/[\w-]+\.md", path.read_text())) <= set(PAGES), path


def test_the_changelog_and_the_citation_are_of_this_version():
    version = tomllib.loads(text("pyproject.toml"))["project"]["version"]
    assert f"\n## {version}\n" in text("CHANGELOG.md")
    assert f"\nversion: {version}\n" in text("CITATION.cff")
