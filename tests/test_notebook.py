import nbformat
import support
from nbclient import NotebookClient


def test_the_notebook_runs_in_a_real_kernel_and_its_training_cell_twice(tiny, tmp_path):
    notebook = nbformat.read(support.ROOT / "examples/09_notebook.ipynb", as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source += f"\nMODEL, STEPS = {tiny!r}, 1"
    training = next(cell for cell in cells if "cg.train(" in cell.source)
    notebook.cells.append(again := nbformat.v4.new_code_cell(training.source))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    def html(cell):
        return cell.outputs[-1]["data"]["text/html"]

    assert "step 1" in html(training)
    assert "runs/notebook-2" in html(again)
    assert all(
        text in html(cells[-2]) for text in ("32 tasks.", "get_weather(city=", "still wrong")
    )
    assert all(text in html(cells[-1]) for text in ("2 tasks.", "book_room(city=", ">error<"))
    assert (tmp_path / "runs/notebook/model/model.safetensors").exists()
