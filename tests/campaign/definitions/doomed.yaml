description: Writes to both databases and submits a follow-up, then always fails.
retry: {attempts: 2, delays: [200ms]}
parameters: {n: int, payer: int, payee: int, amount: int}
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
  - {name: follow, submit: follow_up, with: {n: $n}}
  - {name: fall, sql: SELECT 1 / 0}
