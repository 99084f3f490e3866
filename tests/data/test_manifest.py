import json
import os

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medisent import MedisentError, limits
from medisent.data.manifests.classes import parse_classes
from medisent.data.manifests.manifest import read_manifest
from medisent.data.manifests.selection import (
    limit_labels,
    rows_of_split,
    split_rows,
    stack_channels,
)
from tests.helpers import write_rows

TABLE = [
    ["subject", "image", "label", "classes", "domain", "frame", "split"],
    ["007", "scans/a.nii.gz", "scans/a_gt.nii.gz", "lv=1 myo=2+3", "NA", "3", "train"],
    ["Zoë", "scans/b.nii.gz", "", "", "Zürich", "", "test"],
]
EXPECTED = [
    ("007", "scans/a.nii.gz", {"lv": (1,), "myo": (2, 3)}, "NA", 3, "train"),
    ("Zoë", "scans/b.nii.gz", {}, "Zürich", None, "test"),
]


def essentials(path):
    return [
        (
            r.subject,
            r.image.relative_to(path.parent).as_posix(),
            r.classes,
            r.domain,
            r.frame,
            r.split,
        )
        for r in read_manifest(path)
    ]


def manifest(folder, text, name="m.csv"):
    (folder / name).write_text(text)
    return folder / name


@given(
    delimiter=st.sampled_from([",", ";", "\t", ", ", " ; "]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    title=st.sampled_from(["", "My study, 2024\n\n", "sep=;\n"]),
    shouting=st.booleans(),
    slash=st.sampled_from("/\\"),
)
def test_a_manifest_reads_the_same_however_it_was_saved(
    tmp_path, delimiter, encoding, newline, title, shouting, slash
):
    table = [[cell.replace("/", slash) for cell in row] for row in TABLE] + [[""] * 7]
    if shouting:
        table[0] = [name.upper() for name in table[0]]
        table[1][3:] = "LV = 1 Myo=2 + 3", "NA", "3.0", "Training"
    text = title + newline.join(delimiter.join(row) for row in table)
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    assert essentials(tmp_path / "m.csv") == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["Šťastný Přemysl", "Dvořák Jiří", "Nemocnice České Budějovice"]),
        ("cp1251", ["Иванов Пётр", "Кузнецова Мария", "Городская больница"]),
        ("gbk", ["张伟", "王秀英", "北京协和医院"]),
        ("cp1252", ["Müller Jürgen", "Größer Änne", "Universitätsspital Zürich"]),
    ],
)
def test_a_table_reads_in_the_code_page_of_its_language(tmp_path, encoding, names):
    *subjects, site = names
    text = "subject;image;domain\n" + "".join(
        f"{s};{n}.nii;{site}\n" for n, s in enumerate(subjects)
    )
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    found = [(row.subject, row.domain) for row in read_manifest(tmp_path / "m.csv")]
    assert found == [(subject, site) for subject in subjects]


@pytest.mark.parametrize("column", ["split", "Set", "subset", "PARTITION"])
def test_the_split_column_has_its_usual_names(tmp_path, column):
    path = manifest(tmp_path, f"subject,image,{column}\na,a.nii,Training\nb,b.nii,test")
    assert [row.split for row in read_manifest(path)] == ["train", "test"]


def test_another_column_of_splits_is_refused_but_visits_are_not(tmp_path):
    with pytest.raises(MedisentError, match="'cohort' read as train and test"):
        read_manifest(manifest(tmp_path, "subject,image,cohort\na,a.nii,train\nb,b.nii,test"))
    path = manifest(tmp_path, "subject,image,visit\na,a.nii,test\na,b.nii,retest")
    assert [row.split for row in read_manifest(path)] == ["", ""]


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["subject", "image", "split"], ["a", "a", "test"], ["b", "b"], ["c", "c"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "m.xlsx")
    assert [row.split for row in read_manifest(tmp_path / "m.xlsx")] == ["test", "test", ""]


@pytest.mark.parametrize("again", ["Zoe\u0308 A", "Zoë\u00a0A", "ZOË  A", "Zoë A\u200b"])
def test_one_person_is_one_subject_however_the_id_was_typed(tmp_path, again):
    rows = [{"subject": "Zoë A", "image": "a", "split": "test"}, {"subject": again, "image": "b"}]
    first, second = read_manifest(write_rows(tmp_path / "m.csv", rows))
    assert (second.person, second.split) == (first.person, "test")


def test_classes_in_one_row_hold_for_the_rows_that_name_none(tmp_path):
    text = "subject,image,label,classes\na,a,a_gt,lv=1\nb,b,b_gt,\n"
    assert [row.classes for row in read_manifest(manifest(tmp_path, text))] == [{"lv": (1,)}] * 2
    with pytest.raises(MedisentError, match="row 3: `classes` is empty"):
        read_manifest(manifest(tmp_path, text + "c,c,c_gt,lv=2"))


def test_wrong_paths_list_their_folder_once(tmp_path, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listed.append(folder) or listdir(folder))
    rows = [{"subject": n, "image": f"{n}.nii"} for n in range(50)]
    read_manifest(write_rows(tmp_path / "m.csv", rows))
    assert listed == [tmp_path]


def test_xlsx_cells_read_as_the_spreadsheet_shows_them(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in [["A title"], [], *TABLE]:
        sheet.append(row)
    sheet["A4"], sheet["F4"] = 7, 3.0
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "m.xlsx")
    assert essentials(tmp_path / "m.xlsx") == EXPECTED


def test_paths_are_found_in_any_letter_case_and_under_dataset_dir(tmp_path):
    (tmp_path / "data/Scans").mkdir(parents=True)
    (tmp_path / "data/Scans/a.nii").touch()
    (row,) = read_manifest(manifest(tmp_path, "subject,image\n1,scans\\A.NII"), tmp_path / "data")
    assert row.image.samefile(tmp_path / "data/Scans/a.nii")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("subject,image\n", "no rows"),
        ("subject,imgae\n1,a", "no column is called 'image'.*'imgae'"),
        ("subject,image,lable\n1,a,b", "'lable'.*Did you mean 'label'"),
        ("subject,image,mask\n1,a,b", "'mask'.*Did you mean 'label'"),
        ("subject,image,Image\n1,a,b", "two columns"),
        ("subject,image\n1,a,b", "row 2: 3 cells"),
        ('subject,image\n1,"a\n2,b\n', "row 2: a quote"),
        ("subject,image\n\n,a", "row 3: the subject is empty"),
        ("subject,image,split\n1,a,holdout", "row 2: unknown split"),
        ("subject,image,frame\n1,a,1.5", "row 2: the frame"),
        ("subject,image,classes\n1,a,lv:1", "row 2: cannot read the classes"),
        ("subject,image,split\np1,a,train\nP1,b,test", "row 3: subject 'p1' is in both"),
        ("subject,image,case\n1,a,../x", "cannot name a file"),
        ("subject,image,case\n1,a,x\n2,b,X", "another row has the case"),
    ],
)
def test_faults_name_the_file_and_the_row(tmp_path, text, words):
    with pytest.raises(MedisentError, match=rf"m\.csv.*{words}"):
        read_manifest(manifest(tmp_path, text))


@pytest.mark.parametrize("text", ["lv=1 myo=1", "lv=0", "lv=1.5", "left ventricle=1", "lv=1,2"])
def test_doubtful_classes_are_refused(text):
    with pytest.raises(MedisentError):
        parse_classes(text)


def test_the_limit_on_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(MedisentError, match="too many rows"):
        read_manifest(manifest(tmp_path, "subject,image\n1,a\n2,b\n3,c"))


def test_cases_are_named_after_images_and_made_unique(tmp_path):
    text = "subject,image,frame\n1,x/t1.nii,\n2,y/t1.nii.gz,\n3,c.nii,0\n3,c.nii,11"
    cases = [row.case for row in read_manifest(manifest(tmp_path, text))]
    assert cases == ["x_t1", "y_t1", "c_frame00", "c_frame11"]


def test_across_manifests_an_id_is_one_person_only_within_a_domain(tmp_path):
    first, same, other = (
        manifest(tmp_path, f"subject,image,domain,split\n1,{name},{cells}", f"{name}.csv")
        for name, cells in (("a", "x,train"), ("b", "X,test"), ("c", "y,test"))
    )
    assert len({row.person for row in read_manifest([first, other])}) == 2
    with pytest.raises(MedisentError, match="in both"):
        read_manifest([first, same])


def test_a_decathlon_datalist_is_a_manifest(tmp_path):
    content = {
        "labels": {"0": "background", "1": "Peripheral zone"},
        "modality": {"0": "T2", "1": "ADC"},
        "training": [{"image": "./tr/p1.nii.gz", "label": "./gt/p1.nii.gz"}],
        "test": ["./ts/p2.nii.gz"],
    }
    rows = read_manifest(manifest(tmp_path, json.dumps(content), "dataset.json"))
    assert [(r.subject, r.modality, r.frame, r.split) for r in rows] == [
        ("p1", "t2", 0, ""), ("p1", "adc", 1, ""),
        ("p2", "t2", 0, "test"), ("p2", "adc", 1, "test"),
    ]  # fmt: skip
    assert rows[0].classes == {"peripheral_zone": (1,)}


@pytest.fixture
def rows(tmp_path):
    table = [
        {"subject": n, "image": f"{n}{m}", "label": "l", "modality": m, "domain": n % 2}
        | {"split": "test" if n >= 20 and m == "t1" else ""}
        for n in range(24)
        for m in ("t1", "flair")
    ]
    return read_manifest(write_rows(tmp_path / "m.csv", table))


def test_validation_is_drawn_by_subject_and_never_from_the_test_split(rows):
    training, validation = split_rows(rows, validation=0.2, seed=0)
    trained, validated = ({int(row.subject) for row in part} for part in (training, validation))
    assert (len(validated), len(validation), trained | validated) == (4, 8, set(range(20)))
    assert not trained & validated
    assert {n % 2 for n in validated} == {0, 1}
    assert set(split_rows(rows[::-1], validation=0.2, seed=0)[1]) == set(validation)
    assert set(split_rows(rows, validation=0.2, seed=1)[1]) != set(validation)
    assert len(rows_of_split(rows, None)) == 8
    assert rows_of_split(training, None) == training


@pytest.mark.parametrize(("labelled", "count"), [(1, 1), (1.0, 24), (0.25, 6), (["3", "4"], 2)])
def test_labels_are_limited_by_subject(rows, labelled, count):
    limited = limit_labels(rows, labelled, seed=0)
    kept = [row.subject for row in limited if row.label]
    assert (len(limited), len(kept), len(set(kept))) == (48, 2 * count, count)


def test_channels_are_stacked_in_the_order_asked_for(rows):
    stacked, incomplete = stack_channels(rows[:-1], ["flair", "t1"])
    assert [(r.image.name, r.extra[0].image.name) for r in stacked] == [
        (f"{n}flair", f"{n}t1") for n in range(23)
    ]
    assert "subject '23' has no 'flair'" in incomplete[0][1]
