package proxyproto

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/message"
)

// ErrMalformed is wrapped by every error that is a header's own fault.
var ErrMalformed = errors.New("the PROXY header is malformed")

func malformed(why string) error { return fmt.Errorf("%w: %s", ErrMalformed, why) }

// Peek is that of [message.Arrival].
type Peek func(n int) ([]byte, error)

// StartsWith waits for no more bytes than it takes to tell.
func StartsWith(peek Peek, signature string) (bool, error) {
	for known := 0; known < len(signature); {
		data, err := peek(known + 1)
		if err != nil {
			return false, err
		}
		if known = min(len(data), len(signature)); string(data[:known]) != signature[:known] {
			return false, nil
		}
	}
	return true, nil
}

// ReadV1 returns the header that starts with [SignatureV1], and its size.
func ReadV1(peek Peek) (h Header, size int, err error) {
	for known := 0; known < maxV1; {
		data, err := peek(known + 1)
		if err != nil {
			return h, 0, err
		}
		known = min(len(data), maxV1)
		if line, _, found := bytes.Cut(data[:known], []byte("\r\n")); found {
			h, err = parseLine(string(line))
			return h, len(line) + 2, err
		}
	}
	return h, 0, malformed("the line is too long")
}

func parseLine(line string) (Header, error) {
	words := strings.Split(line, " ")
	if len(words) >= 2 && words[1] == "UNKNOWN" {
		return Header{}, nil
	}
	if len(words) != 6 || words[1] != "TCP4" && words[1] != "TCP6" {
		return Header{}, malformed("the line is not TCP4 or TCP6, two addresses and two ports")
	}
	var ends [2]netip.AddrPort
	for i := range ends {
		ip, ipErr := netip.ParseAddr(words[2+i])
		port, portErr := strconv.ParseUint(words[4+i], 10, 16)
		if ipErr != nil || portErr != nil || ip.Zone() != "" || ip.Is4() != (words[1] == "TCP4") {
			return Header{}, malformed("an address or a port is not valid")
		}
		ends[i] = netip.AddrPortFrom(ip, uint16(port))
	}
	return between(ends[0], ends[1])
}

// between unmaps the addresses, so that a rule about an IPv4 range holds however its client is written.
func between(source, destination netip.AddrPort) (Header, error) {
	for _, end := range []*netip.AddrPort{&source, &destination} {
		ip := end.Addr().Unmap()
		if ip.IsUnspecified() || ip.IsMulticast() || ip == netip.AddrFrom4([4]byte{255, 255, 255, 255}) {
			return Header{}, malformed("an address is not that of one host")
		}
		*end = netip.AddrPortFrom(ip, end.Port())
	}
	return Header{Source: source, Destination: destination}, nil
}

// ReadV2 returns the header that starts with [SignatureV2], and its size.
func ReadV2(peek Peek) (h Header, size int, err error) {
	data, err := peek(fixedV2)
	if err != nil {
		return h, 0, err
	}
	command, family := data[12], data[13]
	if command != commandLocal && command != commandProxy {
		return h, 0, malformed("the version or the command is unknown")
	}
	size = fixedV2 + int(binary.BigEndian.Uint16(data[fixedV2-2:]))
	if data, err = peek(size); err != nil || command == commandLocal {
		return h, size, err
	}
	h, err = parseBlock(family, data[fixedV2:size])
	return h, size, err
}

func parseBlock(family byte, block []byte) (Header, error) {
	var width int
	switch family {
	case tcp4, udp4:
		width = 4
	case tcp6, udp6:
		width = 16
	default:
		return Header{}, malformed("the addresses are neither IPv4 nor IPv6")
	}
	if len(block) < 2*width+4 {
		return Header{}, malformed("it is too short for its addresses")
	}
	end := func(i int) netip.AddrPort {
		ip, _ := netip.AddrFromSlice(block[i*width : (i+1)*width])
		return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(block[2*width+2*i:]))
	}
	h, err := between(end(0), end(1))
	if err != nil {
		return h, err
	}
	for rest := block[2*width+4:]; len(rest) > 0; {
		if len(rest) < tlvOverhead || len(rest) < tlvOverhead+int(binary.BigEndian.Uint16(rest[1:])) {
			return Header{}, malformed("a TLV runs past its end")
		}
		size := tlvOverhead + int(binary.BigEndian.Uint16(rest[1:]))
		h.TLVs = append(h.TLVs, message.ProxyTLV{Type: rest[0], Value: string(rest[tlvOverhead:size])})
		rest = rest[size:]
	}
	return h, nil
}
