package gate

import (
	"cmp"
	"fmt"
	"net/netip"
	"strings"

	"github.com/sendling/sendling/internal/egress/audit"
	"github.com/sendling/sendling/internal/egress/destination"
	"github.com/sendling/sendling/internal/egress/pathrule"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/rbac"
)

const addToEntry = "To allow it, add to the host's entry in the file:"

func badTarget(cause, advice string) *refusal {
	return &refusal{status: 400, reason: audit.BadTarget, kind: "http_request_error", cause: cause, advice: advice}
}

func mismatch(reason audit.Reason, v *visit, what string) *refusal {
	return &refusal{
		status: 421, reason: reason, kind: denied,
		cause:  fmt.Sprintf("the tunnel to %s %s", v.to, what),
		advice: "Open a tunnel for each host, and name the same host and port in CONNECT, TLS and Host.",
	}
}

func upgradeNotAllowed(protocol string) *refusal {
	return &refusal{
		status: 403, reason: audit.UpgradeNotAllowed, kind: denied,
		cause:  "no rule could see what follows an upgrade to " + quote(protocol),
		advice: "Use WebSocket, or a tunnel to a host that has neither rules nor a credential.",
	}
}

func hostNotListed(v *visit) *refusal {
	return &refusal{
		status: 403, reason: audit.HostNotListed, kind: denied,
		cause: v.to.String() + " is not listed", advice: "To allow it, add this to the file:", yaml: newEntry(v),
	}
}

func schemeNotListed(v *visit, listed string) *refusal {
	return &refusal{
		status: 403, reason: audit.SchemeNotListed, kind: denied,
		cause:  fmt.Sprintf("%s is listed for %s, not for %s", v.to.Authority(destination.DefaultPort(v.scheme)), listed, v.scheme),
		advice: fmt.Sprintf("Use %s://. Or, to allow %s://, put this in the file:", listed, v.scheme), yaml: newEntry(v),
	}
}

func callerNotListed(v *visit) *refusal {
	return &refusal{
		status: 403, reason: audit.CallerNotListed, kind: denied,
		cause:  fmt.Sprintf("the entry for %s is not for caller %s", v.to, quote(v.caller.name)),
		advice: addToEntry, yaml: editEntry(v, "callers: ["+quote(v.caller.name)+"]"),
	}
}

// explainFailure says why a later filter or the router answered in the upstream's place. It
// returns nil for a reply that is no failure, or that we cannot improve on.
func explainFailure(req *message.Request, reply *message.Response, v *visit) *refusal {
	const upstreamFlags = message.NoHealthyUpstream | message.UpstreamConnectionFailure | message.UpstreamConnectionTermination |
		message.UpstreamRemoteReset | message.UpstreamProtocolError | message.UpstreamOverflow
	info := req.Info
	switch transport := info.Upstream.TransportFailure; {
	case rbac.Denied(info):
		return requestNotAllowed(info, v)
	case strings.HasPrefix(info.Details, "failed_to_inject_credential"):
		return notInjected(reply, v)
	case info.Upstream.Unreachable != nil:
		return unreachable(info.Upstream.Unreachable, v)
	case info.Flags&upstreamFlags == 0:
		return nil
	case strings.Contains(transport, "CERTIFICATE_VERIFY_FAILED"):
		return &refusal{
			status: 502, reason: audit.UpstreamNotVerified, kind: "tls_certificate_error", allowed: true,
			cause:  "the certificate on the way to " + v.to.String() + " does not verify",
			advice: "The proxy's log has the cause. If the host has a CA of its own, add to its entry in the file:",
			yaml:   editEntry(v, "ca: roots.pem"),
		}
	case strings.Contains(transport, "Secret is not supplied"):
		return credentialMissing("the client certificate or the CA for " + v.to.String())
	}
	return upstreamFailed(v, cmp.Or(info.Upstream.TransportFailure, info.Flags.LongString()))
}

func upstreamFailed(v *visit, detail string) *refusal {
	return &refusal{
		status: 502, reason: audit.UpstreamFailed, kind: "destination_unavailable", allowed: true,
		cause:  fmt.Sprintf("%s gave no answer (%s)", v.to, detail),
		advice: "Check that the host is up, and that the proxy can reach it.",
	}
}

func requestNotAllowed(info *message.Info, v *visit) *refusal {
	why := &refusal{status: 403, reason: audit.RequestNotAllowed, kind: denied, advice: addToEntry}
	if v.method == "CONNECT" || v.rule != "" {
		why.cause, why.advice = "an RBAC policy denies it", "Change the policies of the route to "+v.to.String()+"."
		return why
	}
	method, path := v.method, v.path
	why.cause = fmt.Sprintf("no rule for %s allows %s", v.to, quote(method+" "+path))
	if override, ok := rbac.RefusedOverride(info); ok {
		method, path, why.reason = override.Method, override.Path, audit.OverrideHeader
		why.cause = fmt.Sprintf("%s can make it %s, which no rule for %s allows", quote(override.Source), quote(method+" "+path), v.to)
		if method == "" || strings.Trim(method, "ABCDEFGHIJKLMNOPQRSTUVWXYZ") != "" || !strings.HasPrefix(path, "/") {
			why.advice = "Send the request without it."
			return why
		}
	}
	pattern := pathrule.Suggest(path)
	if pattern != path {
		why.advice = "A rule must cover every way in which a server might read the path. " + addToEntry
	}
	why.yaml = editEntry(v, "allow: ["+quote(method+" "+pattern)+"]")
	return why
}

// notInjected tells a missing secret, which the injector answers with 401, from a request that may not carry one.
func notInjected(reply *message.Response, v *visit) *refusal {
	const grpcUnauthenticated, maxText = "16", 4 << 10
	if reply.Status != 401 && reply.Header.Get("grpc-status") != grpcUnauthenticated {
		text, _ := message.ReadAll(reply.Body, maxText)
		return &refusal{
			status: max(reply.Status, 400), reason: audit.CannotCarryCredential, kind: denied,
			cause:  cmp.Or(strings.TrimSuffix(string(text), "."), "it cannot carry the credential"),
			advice: "Change the request, or the credential in the host's entry in the file.",
		}
	}
	if len(v.entry.credentials) == 0 {
		return credentialMissing("the credential for " + v.to.String())
	}
	names := make([]string, len(v.entry.credentials))
	for i, name := range v.entry.credentials {
		names[i] = quote(name)
	}
	return credentialMissing("secret " + strings.Join(names, " or "))
}

func credentialMissing(what string) *refusal {
	return &refusal{
		status: 502, reason: audit.CredentialMissing, kind: "proxy_configuration_error", allowed: true,
		cause:  what + " has not arrived, is empty, or has expired",
		advice: "Check its source under secrets in the file. The proxy's log has the cause.",
	}
}

func unreachable(failure *message.DestinationError, v *visit) *refusal {
	switch failure.Fault {
	case message.AddressRefused:
		return addressRefused(failure.Address, v)
	case message.NameUnresolved:
		return &refusal{
			status: 502, reason: audit.NameNotResolved, kind: "dns_error", allowed: true,
			cause: "no address was found for " + v.to.Host, advice: "Check the name, and the DNS of the proxy's machine.",
		}
	}
	return upstreamFailed(v, failure.Fault.Details())
}

// addressRefused tells the address only where the edit needs it.
func addressRefused(address netip.Addr, v *visit) *refusal {
	why := &refusal{status: 403, reason: audit.AddressRefused, kind: "destination_ip_prohibited", advice: addToEntry}
	setting := "allow_private: true"
	why.cause = v.to.Host + " has a private or loopback address"
	// One host's need should not open the range to every name that a wildcard covers.
	isWild := strings.HasPrefix(v.entry.upstream, "*")
	apart := isWild && len(v.entry.credentials) == 0 && v.rule == ""
	address = address.Unmap().WithZone("")
	if lifted := address.IsPrivate() || address.IsLoopback() && (!isWild || apart); address.IsValid() && !lifted {
		setting = "allow_addresses: [" + quote(netip.PrefixFrom(address, address.BitLen()).String()) + "]"
		why.cause = v.to.Host + " has an address that is not public"
	}
	why.yaml = editEntry(v, setting)
	if apart {
		why.advice, why.yaml = "To allow it, add this to the file:", newEntry(v)+"    "+setting+"\n"
	}
	return why
}

// newEntry never suggests plaintext, which would silently stand for a credential that is added later.
func newEntry(v *visit) string { return entryYAML(v.to.Authority(destination.HTTPSPort)) }

func editEntry(v *visit, setting string) string {
	// After its host and a slash, an entry's name may list its callers.
	host, _, _ := strings.Cut(v.entry.upstream, "/")
	return entryYAML(cmp.Or(host, v.to.Authority(destination.DefaultPort(v.scheme)))) + "    " + setting + "\n"
}

func entryYAML(host string) string {
	// Bare, a host such as "null", "*.example.com" or "[::1]" would be something else.
	isBare := strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789.:-_") == "" && !strings.HasSuffix(host, ":") &&
		('a' <= host[0] && host[0] <= 'z' && strings.ContainsAny(host, ".:") || '0' <= host[0] && host[0] <= '9' && strings.Count(host, ".") > 1)
	if !isBare {
		host = quote(host)
	}
	return "upstreams:\n  - host: " + host + "\n"
}
