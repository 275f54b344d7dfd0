isolation: read_committed
retry: {attempts: 40, delays: [0s, 200ms, 1s]}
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
  - {name: follow, submit: witness, with: {n: $n}}
