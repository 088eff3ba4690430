package message

import "net/netip"

// The filter state that tells a dynamic forward proxy cluster where to go.
const (
	DynamicHostKey = "envoy.upstream.dynamic_host"
	DynamicPortKey = "envoy.upstream.dynamic_port"
)

// DestinationFault is why a dynamic forward proxy cluster did not try a destination.
type DestinationFault uint8

const (
	// AddressRefused means that resolved_address_filter left the host no address.
	AddressRefused DestinationFault = iota
	// NameUnresolved means that the name has no address, or that DNS did not say.
	NameUnresolved
	// LookupOverflow means that too many names were being looked up.
	LookupOverflow
	// HostMissing means that nothing names a destination.
	HostMissing
	// HostInvalid covers numbers that only some would read as an address, such as 0x7f.1.
	HostInvalid
	// HostMismatch means that the request's authority is not the host that TLS is verified for.
	HostMismatch
)

var destinationFaults = [...]struct {
	status        int
	text, details string
	flag          Flags
}{
	AddressRefused: {503, "the destination's address is not allowed", "destination_address_refused", DNSResolutionFailed},
	NameUnresolved: {503, "DNS resolution failure", "dns_resolution_failure", DNSResolutionFailed},
	LookupOverflow: {503, "Dynamic forward proxy pending request overflow", "dynamic_forward_proxy_pending_request_overflow", 0},
	HostMissing:    {400, "Empty host header", "empty_host_header", 0},
	HostInvalid:    {400, "the destination is neither a host name nor an IP address in its usual form", "invalid_destination", 0},
	HostMismatch:   {421, "the request is for another host than its destination", "destination_mismatch", 0},
}

// Details returns what [Info.Details] is after the fault.
func (f DestinationFault) Details() string { return destinationFaults[f].details }

// DestinationError is the failure of an attempt in which nothing was dialled or sent.
//
// A downstream HTTP filter does not get it as an error, since the router answers with
// [DestinationError.Reply], for CONNECT too. Once next.RoundTrip has returned that reply, the
// filter finds it in req.Info.Upstream.Unreachable, which is nil after any other outcome:
//
//	if u := req.Info.Upstream.Unreachable; u != nil && u.Fault == message.AddressRefused {
//		// u.Host resolved to u.Address, which is not allowed.
//	}
type DestinationError struct {
	Fault DestinationFault
	// Host has no port and no brackets. With HostInvalid it is the client's own text.
	Host string
	// Address is the first of those that were refused, and is set only with AddressRefused.
	Address netip.Addr
	// Err is the underlying cause, for logs. It may be nil.
	Err error
}

func (e *DestinationError) Error() string {
	text := destinationFaults[e.Fault].text
	switch {
	case e.Address.IsValid():
		return text + ": " + e.Address.String()
	case e.Err != nil:
		return text + ": " + e.Err.Error()
	}
	return text
}

func (e *DestinationError) Unwrap() error { return e.Err }

// Record leaves e where filters and logs look for it.
func (e *DestinationError) Record(info *Info) {
	info.Upstream.Unreachable, info.Details = e, e.Fault.Details()
	info.Flags |= destinationFaults[e.Fault].flag
}

// Reply records e and answers req. The reply does not tell what a name resolved to.
func (e *DestinationError) Reply(req *Request) *Response {
	e.Record(req.Info)
	fault := &destinationFaults[e.Fault]
	return LocalReply(req, fault.status, fault.text, fault.details)
}
