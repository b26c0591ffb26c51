#include "areas.h"
#include "flatshard/error.h"

NB_MODULE(_native, module) {
  namespace python = flatshard::python;
  nanobind::set_leak_warnings(false);  // Jobs last as long as the process.
  const nanobind::exception<flatshard::Error> error(module, "FlatshardError", PyExc_RuntimeError);
  python::bind_group(module);
  python::bind_job(module);
  python::bind_engine(module);
  python::bind_kernels(module);
  python::bind_layer(module);
  python::bind_muon(module);
}
