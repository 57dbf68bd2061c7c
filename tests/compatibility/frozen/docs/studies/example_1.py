import modalbridge as mb

if __name__ == "__main__":
    result = mb.run_study(mb.Study.load("studies/table1"), jobs=2)
    print(result.failures(), result.runs["avae"].rows[0])
    mb.write_report(result)
