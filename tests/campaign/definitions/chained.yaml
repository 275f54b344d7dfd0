retry: {attempts: 40, delays: [0s, 200ms, 1s]}
parameters: {n: int, payer: int, payee: int, amount: int}
tasks:
  - name: move
    sql: |
      UPDATE accounts SET balance = balance - :amount WHERE id = :payer;
      UPDATE accounts SET balance = balance + :amount WHERE id = :payee;
      INSERT INTO ledger VALUES (:n, 'paid')
  - {name: follow, submit: follow_up, with: {n: $n}}
