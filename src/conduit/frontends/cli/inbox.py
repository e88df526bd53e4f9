"""Reading and answering messages: inbox and reply."""

import sys
lazy from argparse import Namespace

from conduit import limits
from conduit.client.connection import Connection
from conduit.errors import ConduitError, ErrorCode
from conduit.frontends.cli import inputs, output
from conduit.frontends.cli.agent_name import report_new_mailbox
from conduit.presentation.formatting import (
    describe_reply,
    format_message,
)
lazy from conduit.frontends.cli.parser import Parser
lazy from conduit.frontends.cli.progress_display import StatusLine, call_with_attachments


def configure_inbox(parser: Parser) -> None:
    parser.add_argument("--peek", action="store_true", help="leave them unread")
    parser.add_argument("--unanswered", action="store_true", help="list what awaits your reply")
    parser.add_argument(
        "--wait", type=inputs.parse_seconds, default=0, metavar="S", help="seconds to wait"
    )
    parser.add_argument(
        "--limit", type=inputs.parse_count, default=1000, metavar="N", help="at most N"
    )


def run_inbox(args: Namespace) -> int:
    """Collect unread messages, including late answers.

    Examples:
      conduit inbox --as scout
      conduit inbox --wait 600      # returns as soon as a message arrives
    """
    fields = {"as": args.agent_name, "peek": args.peek, "unanswered": args.unanswered}
    fields |= {
        "check_name": True,
        "timeout": args.wait,
        "limit": min(args.limit, limits.UNREAD_MESSAGES),
    }
    connection = Connection()
    report_new_mailbox(args, connection)
    data = connection.call("inbox", fields)
    if warning := data.get("warning"):
        output.print_stderr(f"conduit: {warning}")
    text = "" if args.json else "\n\n".join(map(format_message, data["messages"])) or "No messages."
    output.print_result(args, data["messages"], text)
    connection.ack_leases(data["leased"])  # Only now, so that an output error loses nothing.
    return output.OK


def configure_reply(parser: Parser) -> None:
    parser.sends_message = True
    parser.add_argument("id", metavar="ID")
    parser.add_argument("text", nargs="?", metavar="TEXT", help="the answer, or - for stdin")
    parser.add_argument("--result", metavar="JSON", help="the answer as JSON, @FILE or -")
    parser.add_argument("--error", metavar="TEXT", help="fail it with this reason, or - for stdin")
    parser.add_argument("--attach", action="append", metavar="FILE", help="send a file; repeatable")
    parser.add_argument("--from", dest="sender", default="", metavar="A", help="if ID is ambiguous")


def run_reply(args: Namespace) -> int:
    """Answer a message that you collected.

    Examples:
      conduit reply ID 'It is 391.'
      conduit reply ID --result '{"passed": 12}' --attach report.html
      conduit reply ID --error 'I have no access to that repository.'

    For any text, such as one with quotes or backticks, give - and write it to stdin:
      conduit reply ID - < answer.txt
    """
    answers = [value for value in (args.text, args.result, args.error) if value is not None]
    if len(answers) > 1 or not (answers or args.attach):
        raise ConduitError(ErrorCode.USAGE, "Give one of TEXT, --result and --error.")
    fields = {"as": args.agent_name, "request_id": args.id, "from": args.sender}
    if args.error is not None:
        fields["error"] = {
            "code": ErrorCode.HANDLER_FAILED,
            "message": inputs.read_text_argument(args.error)[: limits.ERROR_LENGTH],
        }
    elif args.result is not None:
        fields["result"] = inputs.read_json(args.result, "--result")
    else:
        fields["result"] = inputs.read_text_argument(args.text)
    if args.attach:
        line = StatusLine() if sys.stderr.isatty() and not args.json else None
        status = call_with_attachments(Connection(), "reply", fields, args.attach, line)
    else:
        status = Connection().call("reply", fields)
    return output.print_result(args, status, describe_reply(status))
