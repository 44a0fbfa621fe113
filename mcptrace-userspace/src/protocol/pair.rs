//! Things that come in twos. Each kind of two is a type of its own, so that one cannot stand in for another.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// An enum with two values. [`two!`] defines one.
pub trait Two: Copy {
    const BOTH: [Self; 2];

    fn index(self) -> usize;

    fn opposite(self) -> Self {
        Self::BOTH[1 - self.index()]
    }
}

macro_rules! two {
    ($(#[$meta:meta])* $name:ident { $(#[$first_meta:meta])* $first:ident, $(#[$second_meta:meta])* $second:ident $(,)? }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub enum $name {
            $(#[$first_meta])*
            #[default]
            $first,
            $(#[$second_meta])*
            $second,
        }

        impl $crate::protocol::Two for $name {
            const BOTH: [Self; 2] = [Self::$first, Self::$second];

            fn index(self) -> usize {
                self as usize
            }
        }
    };
}
pub(crate) use two;

two! {
    /// What a process does to a stream.
    #[derive(serde::Serialize, serde::Deserialize)]
    Access { Read, Write }
}

/// One value for each of the two values of `K`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pair<K, T>([T; 2], PhantomData<K>);

impl<K: Two, T> Pair<K, T> {
    pub fn from_fn(value: impl FnMut(K) -> T) -> Self {
        Self(K::BOTH.map(value), PhantomData)
    }

    pub fn values(&self) -> std::slice::Iter<'_, T> {
        self.0.iter()
    }

    pub fn values_mut(&mut self) -> std::slice::IterMut<'_, T> {
        self.0.iter_mut()
    }
}

impl<K: Two, T> Index<K> for Pair<K, T> {
    type Output = T;

    fn index(&self, key: K) -> &T {
        &self.0[key.index()]
    }
}

impl<K: Two, T> IndexMut<K> for Pair<K, T> {
    fn index_mut(&mut self, key: K) -> &mut T {
        &mut self.0[key.index()]
    }
}
