description: Records whether the other database already shows the commit that came before.
isolation: read_committed
retry: {attempts: 40, delays: [0s, 200ms, 1s]}
parameters: {n: int}
tasks:
  - {connection: other, sql: "SELECT count(*) FROM ledger WHERE n = :n", into: [seen]}
  - sql: INSERT INTO ledger VALUES (:n, 'saw ' || :seen)
