//! Delivers the packets that are due, and models TCP. Acknowledgements are left out: bytes flow while
//! their own direction is open, which is the harder case for a one-way cut.

use std::time::Duration;

use super::{
    network::{Arrival, NetworkState, Port, wake},
    pipe::{Pipe, PipeId, Segment},
};

/// Linux's shortest wait before it sends a segment again, and its wait for a connection's first.
const RETRANSMIT_MIN: Duration = Duration::from_millis(200);
const RETRANSMIT_OPEN: Duration = Duration::from_secs(1);
const RETRANSMIT_MAX: Duration = Duration::from_secs(120);

impl NetworkState {
    pub(super) fn deliver_until(&mut self, now: Duration) {
        self.now = now;
        while let Some(event) = self.events.first_entry().filter(|it| it.key().0 <= now) {
            match event.remove() {
                Arrival::Segment(pipe) => self.deliver_segments(pipe),
                Arrival::Datagram { from, to, bytes } => {
                    if !self.loses(from.0, to.0)
                        && let Some(socket) = self.datagram_sockets.get_mut(&to)
                    {
                        socket.offer((bytes, from));
                    }
                }
            }
        }
    }

    /// Returns the pipe that the caller reads.
    pub(super) fn open(&mut self, from: usize, (to, port): Port) -> PipeId {
        self.serial += 1;
        let out = PipeId(self.serial * 2);
        self.pipes.insert(out, Pipe { from, to, ..Pipe::default() });
        self.pipes.insert(out.back(), Pipe { from: to, to: from, ..Pipe::default() });
        // Nobody reads it until a listener has taken it.
        self.pipe(out).is_abandoned = true;
        self.send(out, Segment::Open(port));
        out.back()
    }

    /// A connection's pipes are kept for as long as a socket has either.
    pub(super) fn pipe(&mut self, id: PipeId) -> &mut Pipe {
        self.pipes.get_mut(&id).expect("a socket keeps its pipes")
    }

    pub(super) fn send(&mut self, id: PipeId, segment: Segment) {
        let &mut Pipe { from, to, .. } = self.pipe(id);
        let sender = &self.machines[from];
        let is_data = matches!(segment, Segment::Data(_));
        // The system closes a killed process's connections, unless it has no power either.
        if !sender.powered || sender.muted && is_data {
            return;
        }
        let bytes = if let Segment::Data(bytes) = &segment { &bytes[..] } else { &[] };
        self.record(from, to, bytes);
        self.stream_bytes += bytes.len() as u64;
        let mut due = self.arrival(from, to);
        let now = self.now;
        let rate = self.link_faults.get(&(from, to)).and_then(|link_fault| link_fault.rate);
        let pipe = self.pipe(id);
        if let Some(rate) = rate {
            let takes = Duration::from_nanos(bytes.len() as u64 * 1_000_000_000 / rate);
            pipe.busy_until = pipe.busy_until.max(now) + takes;
            due += pipe.busy_until - now;
        }
        pipe.unread_bytes += bytes.len();
        pipe.unsent.push_back((due, segment));
        if !std::mem::replace(&mut pipe.is_scheduled, true) {
            self.schedule(due, Arrival::Segment(id));
        }
    }

    /// The socket that reads `id` is gone.
    pub(super) fn close(&mut self, id: PipeId) {
        let pipe = self.pipe(id);
        pipe.is_abandoned = true;
        pipe.reader = None;
        pipe.received.clear();
        let was_open = pipe.is_open;
        self.pipe(id.back()).writer = None;
        if was_open {
            self.send(id.back(), Segment::Finish);
        } else {
            self.pipe(id.back()).unsent.clear();
        }
        self.remove_if_over(id);
    }

    fn deliver_segments(&mut self, id: PipeId) {
        let now = self.now;
        let Some(&Pipe { from, to, .. }) = self.pipes.get(&id) else { return };
        let bytes_max = self.link_faults.get(&(from, to)).and_then(|it| it.segment_bytes_max);
        while let Some((due, segment)) = self.pipe(id).unsent.front() {
            let due = *due;
            let is_first = matches!(segment, Segment::Open(_) | Segment::Opened);
            let is_too_long = matches!(
                (segment, bytes_max),
                (Segment::Data(bytes), Some(max)) if bytes.len() > max
            );
            if due > now {
                return self.schedule(due, Arrival::Segment(id));
            }
            if is_too_long || self.loses(from, to) {
                let least = RETRANSMIT_MIN + self.latency(from, to) * 2;
                let wait = if is_first { RETRANSMIT_OPEN } else { least };
                let pipe = self.pipe(id);
                let wait = (wait * (1 << pipe.losses.min(10))).min(RETRANSMIT_MAX);
                pipe.losses += 1;
                return self.schedule(now + wait, Arrival::Segment(id));
            }
            let pipe = self.pipe(id);
            pipe.losses = 0;
            let (_, segment) = pipe.unsent.pop_front().expect("it was just seen");
            self.receive(id, to, segment);
        }
        self.pipe(id).is_scheduled = false;
        self.remove_if_over(id);
    }

    fn receive(&mut self, id: PipeId, machine: usize, segment: Segment) {
        let is_abandoned = self.pipe(id).is_abandoned;
        match segment {
            Segment::Open(port) => {
                let listener = self.listeners.get_mut(&(machine, port));
                let is_taken = listener.is_some_and(|listener| listener.offer(id));
                let pipe = self.pipe(id);
                pipe.is_open = is_taken;
                pipe.is_abandoned = !is_taken;
                self.send(id.back(), if is_taken { Segment::Opened } else { Segment::Reset });
            }
            Segment::Opened | Segment::Data(_) if is_abandoned => {
                self.pipe(id).unsent.clear();
                self.send(id.back(), Segment::Reset);
            }
            Segment::Opened => self.pipe(id).is_open = true,
            Segment::Data(bytes) => self.pipe(id).received.push_back(bytes),
            Segment::Finish => self.pipe(id).is_finished = true,
            Segment::Reset => {
                self.pipe(id).is_reset = true;
                wake(&mut self.pipe(id.back()).writer);
            }
        }
        wake(&mut self.pipe(id).reader);
    }

    fn remove_if_over(&mut self, id: PipeId) {
        let is_over = |id| {
            let pipe: &Pipe = &self.pipes[&id];
            pipe.is_abandoned && (pipe.is_open || pipe.unsent.is_empty())
        };
        if is_over(id) && is_over(id.back()) {
            self.pipes.remove(&id);
            self.pipes.remove(&id.back());
        }
    }
}
