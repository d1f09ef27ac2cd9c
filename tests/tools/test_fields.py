"""The rule by which the checks recognize a row."""

import torch

from lightning_seeds.loading.inspection import fields


def epoch():
    rows = ({"id": n, "label": n % 3, "image": torch.rand(64)} for n in torch.randperm(32).tolist())
    return [fields.fields_of(row) for row in rows]


def test_an_id_names_a_row_and_neither_a_label_nor_an_augmented_image_does():
    first = epoch()
    steady = fields.steady_fields(first, epoch())
    assert steady == ["/id", "/label"]
    assert [field for field in steady if fields.tells_rows_apart(fields.values_of(first, field))] == ["/id"]


def test_a_whole_row_shows_any_changed_element():
    tokens = torch.zeros(4096)
    before = fields.fields_of([tokens, tokens.tolist()], whole=True)
    tokens[1] = 1
    after = fields.fields_of([tokens, tokens.tolist()], whole=True)
    assert [field for field in before if before[field] != after[field]] == ["/0", "/1"]
