import os
import sys
import tempfile

import pytest

pytest.register_assert_rewrite("support")

from support import IMPORT_PATH, Job  # noqa: E402

# PyTorch's idle threads would spin on the core that the other worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
sys.path.insert(0, IMPORT_PATH[0])
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*IMPORT_PATH, os.getenv("PYTHONPATH")]))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


@pytest.fixture(scope="session", autouse=True)
def own_mpi_folder():
    """An mpirun that ends removes OpenMPI's folder, even while another worker's is starting."""
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMPI_MCA_orte_tmpdir_base", folder)
        yield
