def ask(row: dict[str, str]) -> dict[str, str]:
    return {"prompt": f'{row["question"]}\nThink step by step, then give the final number after "####".'}
