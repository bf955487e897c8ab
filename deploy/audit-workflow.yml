# A GitHub Actions workflow that audits an engine whenever its version or flags change.
name: KV-cache audit
on:
  pull_request:
    paths: [requirements.txt, serve.sh]
jobs:
  audit:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Install the engine, and kvforensics apart from it
        run: |
          python -m venv engine && engine/bin/pip install -r requirements.txt
          python -m venv tools && tools/bin/pip install "$KVFORENSICS_SOURCE"
        env:
          KVFORENSICS_SOURCE: ${{ vars.KVFORENSICS_SOURCE }} # a wheel, a checkout or a git URL
      - name: Audit
        run: >
          tools/bin/kvforensics audit -o audit --url 127.0.0.1:8000 --require full-pool
          --fail-on pool-smaller-than-context,cross-salt-hit --junit audit.xml -- sh serve.sh
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: audit
          path: |
            audit.xml
            audit/audit.md
            audit/reproducer
