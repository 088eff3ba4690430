// Package proxyproto reads and writes the headers of HAProxy's PROXY protocol, by which one
// proxy tells the next whose connection it carries.
package proxyproto

import (
	"encoding/binary"
	"fmt"
	"net/netip"

	"github.com/sendling/sendling/internal/message"
)

// The signatures start every header of their version.
const (
	SignatureV1 = "PROXY "
	SignatureV2 = "\r\n\r\n\x00\r\nQUIT\n"
)

const (
	// maxV1 is the longest line, with its ending.
	maxV1 = 107
	// fixedV2 is the signature, the command, the family and the length of the rest.
	fixedV2 = len(SignatureV2) + 4
	// tlvOverhead is a TLV's type and length.
	tlvOverhead = 3
	// maxTLVBytes leaves room for the largest addresses in a length of 16 bits.
	maxTLVBytes = 1<<16 - 1 - 36

	commandLocal, commandProxy = 0x20, 0x21
	tcp4, udp4, tcp6, udp6     = 0x11, 0x12, 0x21, 0x22
)

// Header describes a connection. Without addresses it says that the connection is the sender's own.
type Header struct {
	Source, Destination netip.AddrPort
	// TLVs exist in version 2 only.
	TLVs []message.ProxyTLV
}

// ips returns both addresses in one family, or false if one is missing.
func (h Header) ips() (source, destination netip.Addr, ok bool) {
	source, destination = h.Source.Addr(), h.Destination.Addr()
	if !source.IsValid() || !destination.IsValid() {
		return source, destination, false
	}
	if source.Is4() && destination.Is4() {
		return source, destination, true
	}
	return netip.AddrFrom16(source.As16()), netip.AddrFrom16(destination.As16()), true
}

// V1 returns the header as a line of text.
func (h Header) V1() []byte {
	source, destination, ok := h.ips()
	if !ok {
		return []byte(SignatureV1 + "UNKNOWN\r\n")
	}
	if source.Is4() {
		return fmt.Appendf(nil, "%sTCP4 %s %s %d %d\r\n", SignatureV1, source, destination, h.Source.Port(), h.Destination.Port())
	}
	return fmt.Appendf(nil, "%sTCP6 %s %s %d %d\r\n", SignatureV1, hexOnly(source), hexOnly(destination), h.Source.Port(), h.Destination.Port())
}

// hexOnly avoids the dotted form of a mapped address, which the protocol does not allow.
func hexOnly(ip netip.Addr) string {
	if ip.Is4In6() {
		return ip.StringExpanded()
	}
	return ip.String()
}

// V2 returns the header in binary. It leaves out each TLV that does not fit, and then whole is false.
func (h Header) V2() (encoded []byte, whole bool) {
	encoded = append([]byte(SignatureV2), commandLocal, 0, 0, 0)
	source, destination, ok := h.ips()
	if !ok {
		return encoded, true
	}
	encoded[12], encoded[13] = commandProxy, tcp6
	if source.Is4() {
		encoded[13] = tcp4
	}
	encoded = append(append(encoded, source.AsSlice()...), destination.AsSlice()...)
	encoded = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint16(encoded, h.Source.Port()), h.Destination.Port())
	room, whole := maxTLVBytes, true
	for _, tlv := range h.TLVs {
		if size := tlvOverhead + len(tlv.Value); size > room {
			whole = false
		} else {
			room -= size
			encoded = append(binary.BigEndian.AppendUint16(append(encoded, tlv.Type), uint16(len(tlv.Value))), tlv.Value...)
		}
	}
	binary.BigEndian.PutUint16(encoded[fixedV2-2:], uint16(len(encoded)-fixedV2))
	return encoded, whole
}
