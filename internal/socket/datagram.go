package socket

const (
	// MaxDatagram holds any UDP payload.
	MaxDatagram = 1 << 16
	// defaultDatagramLimit is Envoy's.
	defaultDatagramLimit = 1500
)

// DatagramLimit returns the size of the largest datagram to take, given a max_rx_datagram_size that may be zero.
func DatagramLimit(configured uint64) int {
	if configured == 0 {
		return defaultDatagramLimit
	}
	return int(min(configured, MaxDatagram))
}
