- id: onnx-mem
  name: onnx-mem check
  description: Check each changed ONNX model against its memory budget.
  entry: onnx-mem check
  language: python
  files: \.onnx$
  require_serial: true

# Editing a budget touches no model, so the hook above would not run.
- id: onnx-mem-config
  name: onnx-mem check (budgets changed)
  description: Check every model that the config covers when the config or the baseline changes.
  entry: onnx-mem check
  language: python
  files: (^|/)(onnx-mem\.toml|onnx-mem-baseline\.json|pyproject\.toml)$
  pass_filenames: false
