isolation: read_committed
retry: {attempts: 40, delays: [0s, 200ms, 1s]}
parameters: {n: int}
tasks:
  - sql: INSERT INTO ledger VALUES (:n, 'followed')
