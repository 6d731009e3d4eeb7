"""Attaches to the launcher whose process ID is given, and inspects its job of two ranks."""

import sys

import pmix

tool = pmix.PMIxTool()
address = [{"key": pmix.PMIX_SERVER_PIDINFO, "value": int(sys.argv[1]), "val_type": pmix.PMIX_PID}]
assert tool.init(address)[0] == pmix.PMIX_SUCCESS and tool.is_connected()
status, [server] = tool.get_servers()
status, [namespaces] = tool.query([{"keys": [pmix.PMIX_QUERY_NAMESPACES]}])
assert namespaces["value"] == server["nspace"]
job = {"nspace": server["nspace"], "rank": pmix.PMIX_RANK_WILDCARD}
assert tool.get(job, pmix.PMIX_JOB_SIZE, [])[1]["value"] == 2
assert tool.disconnect(server) == pmix.PMIX_SUCCESS and not tool.is_connected()
assert tool.attach_to_server(address)[2] == server
assert tool.finalize() == pmix.PMIX_SUCCESS
print("ok")
