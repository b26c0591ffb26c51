import os
import sys
import tempfile

import pytest

pytest.register_assert_rewrite("support")

from support import BUILD, Job  # noqa: E402

# The package as the build lays it out, for these tests and for the ranks that they launch.
sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(BUILD / "python"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def own_mpi_folder():
    """An mpirun that ends removes OpenMPI's folder, even while another worker's is starting."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_MCA_orte_tmpdir_base", folder)
        yield
