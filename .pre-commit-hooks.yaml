- id: dsbatch-check
  name: dsbatch check
  description: Check DeepSpeed configs. Installs dsbatch, and with it PyTorch, into pre-commit's cache.
  entry: dsbatch check
  language: python
  files: &configs '(?i)(deepspeed|(^|[/_.-])(ds|zero[0-3]?)[/_.-]).*(json|ya?ml)$'
  require_serial: true
- id: dsbatch-check-installed
  name: dsbatch check
  description: Check DeepSpeed configs with the dsbatch that is on PATH.
  entry: dsbatch check
  language: system
  files: *configs
  require_serial: true
