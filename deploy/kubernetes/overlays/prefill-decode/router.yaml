- {op: add, path: /spec/template/spec/containers/0/args/-, value: --pd-disaggregation}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --prefill-selector=headrace/role=prefill}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --decode-selector=headrace/role=decode}
# A decode worker is sent the prompt's blocks, so its own cache matters less than its load.
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --decode-policy=least_load}
