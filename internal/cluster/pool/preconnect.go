package pool

// maxPreconnects bounds the dials that one request starts for later ones.
const maxPreconnects = 3

// preconnect opens connections until there is room for [Config.PreconnectRatio] times the requests
// at hand. Only a request's arrival calls it, so an endpoint that is down is not dialled in a loop.
func (l *lane) preconnect() {
	p := l.pool
	if p.cfg.PreconnectRatio <= 1 || p.draining || l.key.singleUse {
		return
	}
	wanted := float64(l.streams+l.queue.Len()) * p.cfg.PreconnectRatio
	for i := 0; i < maxPreconnects && float64(len(l.conns))*float64(l.streamsPerConn) < wanted && p.hasRoomForConnection(l.breakers); i++ {
		l.startDial()
	}
}
