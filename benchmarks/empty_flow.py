"""A Prefect flow that opens one MLflow run and does nothing else, on clickmill's own set-up."""

from clickmill.operations import environment
from clickmill_cli.servers import prefect_for_one_run


def main() -> None:
    workspace = environment.prepare()
    with prefect_for_one_run(workspace) as wait_for_prefect:
        from prefect import flow

        from clickmill.operations.registry.client import connect

        client = connect(workspace)

        @flow(persist_result=False)
        def empty() -> None:
            client.set_terminated(client.create_run("0").info.run_id)

        wait_for_prefect()
        empty()


if __name__ == "__main__":
    main()
