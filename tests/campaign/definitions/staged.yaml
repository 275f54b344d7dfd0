description: Several transactions, the first over both databases. A fifth fail halfway, once.
transaction: supported
retry: {attempts: 40, delays: [0s, 200ms, 1s]}
parameters: {n: int, payer: int, payee: int, amount: int}
tasks:
  - name: send
    transaction: required
    isolation: read_committed
    tasks:
      - name: debit
        sql: |
          UPDATE accounts SET balance = balance - :amount WHERE id = :payer;
          INSERT INTO ledger VALUES (:n, 'paid')
      - name: credit
        connection: other
        sql: |
          UPDATE accounts SET balance = balance + :amount WHERE id = :payee;
          INSERT INTO ledger VALUES (:n, 'received')
  - name: check
    transaction: required
    isolation: read_committed
    tasks:
      - {name: stumble, sql: "SELECT 1 / (:attempt - 1 + :n % 5)"}
      - {name: look, package: witness, with: {n: $n}}
  - {name: follow, submit: follow_up, with: {n: $n}}
